"""Predicting categories and outcomes: one lane a stream, which reads all its targets and covariates."""
