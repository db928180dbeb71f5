"""What runs on each node: the keeper, the agent, and the processes that the agent watches."""
