"""Jobs beside a run: evaluation, export, and the probe of `doctor`."""
