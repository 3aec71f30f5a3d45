"""FP8: which layers run in it, and how they multiply."""
