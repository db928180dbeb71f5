"""What a study needs beyond one run: branching from runs, and setting them side by side."""
