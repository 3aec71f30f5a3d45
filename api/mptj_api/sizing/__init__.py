"""What a job needs and what it can have: GPUs, pools, device memory, host memory and disk."""
