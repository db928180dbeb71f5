"""What each type of policy has in its folder. These modules need no torch."""
