"""The tools that can get a copy of a run, and the process that keeps a copy up to date."""
