"""What is said of each step as it arrives: its expected value, its surprise and its anomaly score."""
