"""Where things run: the plan, the Slurm and local back ends, and the agent on each node."""
