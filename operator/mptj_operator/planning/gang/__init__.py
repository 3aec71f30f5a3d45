"""Keeping a job's admission under a scheduler that admits whole groups, such as Kueue."""
