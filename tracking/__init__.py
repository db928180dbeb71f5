"""A run's record: its logs, the figures that are worked out from them, and their copies."""
