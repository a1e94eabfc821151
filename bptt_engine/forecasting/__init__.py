"""What the forecaster sees and how it answers. Nothing here imports torch, so a gateway can forecast."""
