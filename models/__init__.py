"""All that knows a model: its family, its chat format, its files and its adapters."""
