"""The worker loop and its generation engines."""
