"""Keeping a job's pods in being, and explaining why they are not up."""
