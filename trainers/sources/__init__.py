"""Where batches come from: the workers' rollouts, or the rows of the data."""
