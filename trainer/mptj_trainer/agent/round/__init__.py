"""Running one round on a worker, and gathering the evidence of how it goes."""
