"""What runs on each node: the keeper, the agent, and the ranks and workers that it watches."""
