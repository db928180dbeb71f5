"""Data sets: reading their rows, preparing and storing prompts, and the order of training."""
