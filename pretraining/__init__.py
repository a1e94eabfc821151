"""Makes the weights that the forecaster ships with, from generated series alone: `python -m pretraining`."""
