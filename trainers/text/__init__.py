"""From token sequences to log-probs: micro-batches, packing and the output head."""
