"""Watching a run's numbers: the loss scale, spikes, ranges of values, and FP8's errors."""
