"""Scoring completions: the built-in rewards, users' functions, and the processes that run them."""
