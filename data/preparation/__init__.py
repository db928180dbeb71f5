"""Checking and tokenizing every row, once, on the login node."""
