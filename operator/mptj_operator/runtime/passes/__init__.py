"""Passes over jobs: their queue, what each pass reads, and its writes."""
