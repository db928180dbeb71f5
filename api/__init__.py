"""What a user can do, as functions. They return data and raise typed errors, and never print."""
