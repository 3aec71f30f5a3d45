"""The recovery policy: what ended a round, what to do about it, and what to remember."""
