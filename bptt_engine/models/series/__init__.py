"""Forecasting numeric targets: one lane a column, with shared weights."""
