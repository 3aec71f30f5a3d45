"""Training steps: their rows, their passes and update, and the queue of their unread results."""
