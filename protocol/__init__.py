"""The run directory, through which all processes coordinate. See docs/protocol.md."""
