"""Faults of the node under a job's second pod, which `planted.py` plants in each of its pods."""

import socket
import time

from tests.trainer.plants import around
from tests.trainer.training.flips import flip

BLOCK_SECONDS = 0.15
WRONG_EVERY_STEPS = 3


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
