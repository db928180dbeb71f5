"""Jinja templates of the batch scripts."""
