"""Comparing runs: which settings differ, and whether the results differ by more than noise."""
