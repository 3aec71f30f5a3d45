"""Which pools and nodes a job can use, and which nodes it leaves."""
