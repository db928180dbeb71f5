"""The engines that generate tokens."""
