"""Prometheus remote write 1.0: a model for each metric name, and a stream for each set of labels."""
