"""What a step reports, and whether the run is still healthy."""
