"""A run's copy in MLflow, and the dashboard that shows it."""
