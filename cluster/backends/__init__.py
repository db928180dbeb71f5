"""Where a job runs: on this machine, or under Slurm."""
