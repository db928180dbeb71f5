"""Where things run: the plan, the Slurm and local backends, and the agent on each node."""
