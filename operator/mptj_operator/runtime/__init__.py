"""All of the operator's I/O: watching, polling, writing, and serving metrics."""
