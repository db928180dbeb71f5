"""What is decided before a job starts: which role gets which GPUs, and how it uses their memory."""
