"""What the roles tell each other: tickets, their outcomes, and heartbeats."""
