"""What the trainer reads: the rows in the cache, and which of them each step takes."""
