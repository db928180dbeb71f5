"""Chat formats: how a model's template writes turns, thoughts and tool calls."""
