"""The metrics log, and its copy in MLflow."""
