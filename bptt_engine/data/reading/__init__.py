"""Cells as people write them, read as numbers, labels and times. `bptt_engine.data.columns` is the way in."""
