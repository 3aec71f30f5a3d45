"""Deciding from the evidence whether a round is over, and why. No module here does I/O."""
