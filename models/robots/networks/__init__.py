"""The network of each type of policy, with its tensors under the names that its files have."""
