"""The reward service: rewards on nodes of their own, and in another Python than slurmrl's."""
