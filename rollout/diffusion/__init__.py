"""The worker's side of a diffusion model: its engine, and its producer."""
