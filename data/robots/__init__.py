"""A robot policy's data: where its episodes begin, how they travel, and demonstrations."""
