"""The commands that look at several runs."""
