"""Checkpoints: their format, saving and resuming, and which to keep."""
