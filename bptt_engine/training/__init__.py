"""How gradients travel through time and become an update."""
