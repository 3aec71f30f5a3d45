"""The Kubernetes operator: turns jobs into pods and rounds."""
