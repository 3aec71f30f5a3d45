"""A rank's ties to its peers and its agent, and its faults. Only world and nccl import torch."""
