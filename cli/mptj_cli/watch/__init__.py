"""`mptj watch`: following a job on a cluster."""
