"""Keeping an engine's weights at the version that the trainer has published."""
