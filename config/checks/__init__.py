"""Checks of a config that need neither files nor a cluster."""
