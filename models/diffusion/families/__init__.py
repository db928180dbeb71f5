"""A file for each family, and two for what several share."""
