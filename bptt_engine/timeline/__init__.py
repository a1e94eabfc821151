"""Times to steps: a stream's clock, where its rows fall, and which of them are new."""
