"""Slurm: its commands, what a site offers, and the batch script of a job."""
