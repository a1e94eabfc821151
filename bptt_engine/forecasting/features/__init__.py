"""Kernels that turn a history into what the network sees. They are causal, and free of the values' scale.

The shipped weights were trained on these very features, so a change here needs `python -m pretraining`. A bare factor
or offset around a feature only brings it to about zero mean and unit spread.
"""
