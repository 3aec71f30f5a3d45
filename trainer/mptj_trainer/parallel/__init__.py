"""Spreading a model over the ranks: the mesh, FSDP's groups, tuning, and the first weights."""
