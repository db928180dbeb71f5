"""What robot policies learn from: episodes in simulators, and demonstrations."""
