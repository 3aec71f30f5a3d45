"""Kubernetes objects: building a job's own, and reading what the API server sends. Pure."""
