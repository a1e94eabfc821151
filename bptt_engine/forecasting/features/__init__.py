"""Kernels that turn a history into what the network sees. They are causal, and free of the values' scale."""
