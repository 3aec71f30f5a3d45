"""The real CUDA code on a GPU that computes nothing. See docs/null-gpu.md."""
