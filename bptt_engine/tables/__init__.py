"""Bytes, files and frames to `Events`."""
