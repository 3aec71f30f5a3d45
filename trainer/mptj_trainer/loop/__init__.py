"""The training loop, and what it does between steps: vote, save, evaluate and log."""
