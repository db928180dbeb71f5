"""All that knows Slurm: its commands, its states, what a site offers, and batch scripts."""
