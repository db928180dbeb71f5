"""A process's life, its device, users' code, and the sandbox for generated programs."""
