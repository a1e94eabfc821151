"""The network that forecasts numeric targets, with its pretrained weights."""
