"""The processes that the agent starts: the fork server, and torchrun as its fork."""
