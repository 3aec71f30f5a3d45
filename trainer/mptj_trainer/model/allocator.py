"""Settings of torch's allocators, made before a rank's first tensor on its GPU."""

import os

import torch

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""torch reads the first that is set."""


def configure(device: torch.device, *, expandable: bool) -> bool:
    """Say whether expandable segments are in use. What the user has set in torch's way wins.

    Fixed segments fragment: tens of GiB are reserved beyond what is allocated, and near the card's
    limit torch waits for the device and frees them all, in every step.
    """
    if device.type != "cuda" or torch.version.hip:
        return False
    settings = ["expandable_segments:True"]
    if torch.__version__ >= "2.13":  # Offloaded shards would each take a power of two of bytes.
        settings.append("pinned_max_round_threshold_mb:1")
    # A later setting replaces an earlier one.
    settings.append(next(filter(None, map(os.environ.get, _VARIABLES)), "").replace(" ", ""))
    if not expandable:
        settings.append("expandable_segments:False")
    text = ",".join(filter(None, settings))
    torch._C._accelerator_setAllocatorSettings(text)
    return "expandable_segments:False" not in text
