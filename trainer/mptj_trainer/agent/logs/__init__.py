"""What the agent tells people: lines of progress, and the logs of failed rounds."""
