"""Deciding what to do about a job. Pure: `planner.plan` takes an observation, and does no I/O."""
