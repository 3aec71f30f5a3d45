"""This machine: its processes, its packages, and the cache of what tests download."""
