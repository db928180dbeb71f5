"""The mathematics of each method: advantages, losses and the learning rate."""
