"""The engine and the producer of robot policies."""
