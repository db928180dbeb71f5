"""A run directory's records: what was frozen, its submissions, attempts and side jobs."""
