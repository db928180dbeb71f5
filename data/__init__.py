"""Data sets, prompts and their order."""
