"""Container images: making one, and entering it in a job."""
