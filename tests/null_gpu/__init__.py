"""The real CUDA code on a GPU that computes nothing. See tests/null_gpu/README.md."""
