"""A report on runs: one HTML file that needs no server. The files beside these are its page."""
