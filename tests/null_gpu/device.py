"""The null GPU from within a rank: its settings, its counters, and what torch needs on it."""

import ctypes
import os
import re
import warnings
from collections import Counter
from pathlib import Path

import torch

from tests.trainer.plants import around, plant

_HEADER = (Path(__file__).parent / "library/null_gpu.h").read_text()
_COUNTERS = re.findall(r"(\w+),", _HEADER.partition("enum counter {")[2].partition("}")[0])
_CUDNN_OPS = ("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward")
_overrides = []


def counters():
    """This process's counts so far, by the names in null_gpu.h, in lower case."""
    values = (ctypes.c_long * len(_COUNTERS)).in_dll(ctypes.CDLL(None), "null_gpu_counters")
    return Counter(dict(zip(map(str.lower, _COUNTERS), values, strict=True)))


def _without_preflight(original, launch, launch_file):
    launch = launch.but(needs_preflight=False)
    launch_file.write_text(launch.model_dump_json())
    original(launch, launch_file)


@plant
def null_gpu(*, preflight=False, **settings):
    """Every round on the null GPU needs this. `sm=80` sets NULL_GPU_SM, and so on."""
    import torch._inductor.config as inductor
    from torch._decomp import meta_table

    if not preflight:  # It would reject the card. Ranks that start cold follow the launcher too.
        around("mptj_trainer.agent.processes.torchrun:_torchrun", _without_preflight)
    os.environ.update({f"NULL_GPU_{name.upper()}": str(value) for name, value in settings.items()})
    inductor.triton.autotune_pointwise = False  # One try a kernel.
    # cuDNN can't plan without a real driver. Its operators' meta functions allocate what they do.
    _overrides.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):
        for name in _CUDNN_OPS:
            library.impl(name, meta_table[getattr(torch.ops.aten, name).default], "CUDA")


@plant
def even_routing():
    """The null GPU reads zeros, so spread experts get the counts of an even routing."""

    def count(original, trip, leaving, arriving, width):
        original(trip, leaving, arriving, width)
        return [[len(range(rank, trip._shape.numel(), width)) for rank in range(width)]] * 2

    around("mptj_trainer.parallel.experts:_Trip._count", count)
