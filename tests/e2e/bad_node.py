"""Faults of nodes, most under a job's second pod. `planted.py` plants them in each of its pods."""

import socket
import time

from tests.trainer.plants import around
from tests.trainer.training.flips import flip

BLOCK_SECONDS = 0.15
WRONG_EVERY_STEPS = 3
SMALL_MEMORY_BYTES = 3_200_000


def _is_here():
    return socket.gethostname().endswith("-1")


def half_speed():
    def forward(original, *args, **kwargs):
        time.sleep(BLOCK_SECONDS * (2 if _is_here() else 1))
        return original(*args, **kwargs)

    around("transformers.models.llama.modeling_llama:LlamaDecoderLayer.forward", forward)


def flipped_bits():
    if _is_here():
        flip(range(WRONG_EVERY_STEPS, 10**6, WRONG_EVERY_STEPS), 1, "forward")()


def small_memory():
    """The local cluster has no cgroups, so a pod's memory limit would not reach the plan."""
    around("mptj_trainer.ranks.world:World.device_memory_bytes", lambda *_: SMALL_MEMORY_BYTES)
