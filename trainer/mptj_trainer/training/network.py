"""The network between a round's workers: what it is, how fast, and whether it sets the pace."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist

from mptj_api.protocol.figures import Setup
from mptj_api.spec import JobSpec, Mode, compute_dtype
from mptj_trainer.model import precision
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.ranks import rdma
from mptj_trainer.ranks.world import World

_MOST_TIMED_BYTES = {"cuda": 2**28, "cpu": 2**22}
_GB = 1e9


class Network:
    """Checks the network, if there are several workers. Make it before any collective on a GPU."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._spans_workers = world.size > world.local_size
        self._uses_nccl = self._spans_workers and world.device.type == "cuda"
        self._shortfall = self._ask_all(rdma.locked_memory_shortfall)
        if self._shortfall:
            # NCCL does not fall back from this: it would fail in every round.
            os.environ["NCCL_NET"] = "Socket"

    def check(
        self, spec: JobSpec, setup: Setup, sharded: ShardedModel, peak: float | None
    ) -> Setup:
        """Add the bandwidth to the setup, and warn of sockets and of a slow network.

        `peak` is the tokens a second at an MFU of 1, if that is known.
        """
        if not self._spans_workers:
            return setup
        bandwidth = self._time_all_reduce(_timed_bytes(sharded, self._world.device))
        warnings = []
        if cause := self._shortfall or self._ask_all(rdma.why_on_sockets):
            warnings.append(f"The workers talk over TCP sockets, not RDMA. {cause}")
        if bandwidth and peak and (pace := _slow_pace(spec, setup, sharded, peak, bandwidth)):
            warnings.append(pace)
        # A report holds one warning, and the lead's may be of the data or a damaged checkpoint.
        if warnings and self._world.rank == self._world.local_size:
            self._world.channel.warn(" ".join(warnings))
        return setup.but(all_reduce_bytes_per_second=bandwidth)

    def _ask_all(self, look: Callable[[], str]) -> str:
        """Return some rank's finding, if any. A pod that can't be looked into has none."""
        if not self._uses_nccl:
            return ""
        finding = ""
        with suppress(OSError):
            finding = look()
        return self._world.first_error(finding)

    def _time_all_reduce(self, size: int) -> float | None:
        """Return the bus bandwidth as nccl-tests defines it, or None if some rank has no room."""
        world, buffer = self._world, None
        with suppress(RuntimeError):  # A GPU that is at fault, and not just full, fails the step.
            buffer = torch.zeros(math.ceil(size / 4), dtype=torch.float32, device=world.device)
        if world.first_error("no room" if buffer is None else ""):
            return None
        assert buffer is not None
        for _ in range(2):  # The first makes the connections.
            began = time.perf_counter()
            dist.all_reduce(buffer)
            if buffer.is_cuda:
                torch.cuda.synchronize()
            nanoseconds = math.ceil(1e9 * (time.perf_counter() - began))
            world.channel.tick()
        # The rank that came last waited for no other.
        seconds = world.smallest(nanoseconds) / 1e9
        return round(2 * _sent_share(world.size) * buffer.nbytes / seconds)


def _slow_pace(
    spec: JobSpec, setup: Setup, sharded: ShardedModel, peak: float, bandwidth: float
) -> str:
    """Return a warning if a step's traffic takes longer than the arithmetic that should hide it."""
    rows, sent = spec.training.batch_size, setup.sent_bytes or 0
    speed = _likely_mfu(sharded.mode, spec) * peak
    sending, computing = sent / bandwidth, rows * spec.data.sequence_length / speed
    if sending <= computing:
        return ""
    cure = "raise training.globalBatchSize"
    if sharded.strategy in ("full", "gradOp"):
        cure = "set sharding.strategy to hybrid if one worker can hold the model"
    return (
        f"The network will set the pace, not the GPUs: at the measured {bandwidth / _GB:.3g} GB/s, "
        f"a step's {sent / _GB:.3g} GB take {sending:.3g} s, and its arithmetic about "
        f"{computing:.3g} s. Use a faster network or fewer workers, or {cure}."
    )


def _likely_mfu(mode: Mode, spec: JobSpec) -> float:
    """Return the likely share of the BF16 peak. TF32 peaks at a half, and FP32 at a fifteenth."""
    if mode != "fp32":
        return 0.4
    return 0.2 if spec.precision.tf32 else 0.04


def _timed_bytes(sharded: ShardedModel, device: torch.device) -> int:
    """Return the bytes to time: a block's weights, as in FSDP's own messages."""
    values = max(map(_count, sharded.blocks or [sharded.decoder]))
    return min(values * _compute_width(sharded.mode), _MOST_TIMED_BYTES[device.type])


def _sent_share(ranks: int) -> float:
    """The share of a tensor that each rank of a ring sends, to gather it or to scatter it."""
    return (ranks - 1) / ranks


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _compute_width(mode: Mode) -> int:
    return precision.DTYPES[compute_dtype(mode)].itemsize
