"""What stands in for parts of a decoder layer: attention, recurrences, routers and experts."""
