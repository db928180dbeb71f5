"""The built-in rewards of generated images and videos."""
