"""The config: `schema` declares its keys, and `load` reads and validates a user's values."""
