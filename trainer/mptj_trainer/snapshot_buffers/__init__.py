"""The workers' memory as a store of files: an agent's buffers, its port, and reading from both."""
