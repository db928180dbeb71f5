"""Weights on disk: manifests, published versions, deltas and checkpoints."""
