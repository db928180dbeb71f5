"""Publishing weights for the workers, and saving checkpoints."""
