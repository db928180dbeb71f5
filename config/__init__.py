"""The typed config: its schema, loading and validation."""
