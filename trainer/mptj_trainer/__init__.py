"""What runs in a worker: the agent, the data pipeline and the FSDP2 trainer."""
