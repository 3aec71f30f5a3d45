"""Finding the data files, telling how each is laid out, and pinning them for the run."""
