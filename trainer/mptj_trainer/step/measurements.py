"""Measurements of speed and numerics. Those that cost anything are taken at logged steps only."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mptj_trainer.ranks.exchanges import EXCHANGES

_SAMPLES_PER_TENSOR = 4096


def count_underflow(gradients: Iterable[Tensor], dtype: torch.dtype) -> tuple[Tensor | int, int]:
    """Return how many sampled gradient values are below the dtype's normal range, and of how many.

    Zeros count: once a value has underflowed altogether, nothing else is left of it.
    """
    samples = [g.view(-1)[:: g.numel() // _SAMPLES_PER_TENSOR | 1] for g in gradients]
    if not samples:
        return 0, 0
    values = torch.cat(samples)
    return (values.abs() < torch.finfo(dtype).smallest_normal).sum(), len(values)


class ComputeTimer:
    """Times the blocks' forward passes, without FSDP's hooks and the exchanges inside the blocks.

    Collectives make every rank's step equally long; this is what tells a straggler.
    """

    def __init__(self, blocks: list[nn.Module], device: torch.device) -> None:
        self._blocks, self._on_gpu = blocks, device.type == "cuda"
        self._marks: list[Any] = []
        """The start and the end of each span of this rank's own work."""
        self._in_block = False

    @contextmanager
    def timing(self) -> Iterator[None]:
        self._marks = []
        with ExitStack() as hooks:
            EXCHANGES.mark_waits(self._mark_wait)
            hooks.callback(EXCHANGES.mark_waits, None)
            for block in self._blocks:
                hooks.enter_context(block.register_forward_pre_hook(self._mark_block))
                hooks.enter_context(block.register_forward_hook(self._mark_block, prepend=True))
            yield

    def seconds(self) -> float:
        """Return the timed step's seconds. The device must have finished the step."""
        spans = zip(self._marks[::2], self._marks[1::2], strict=True)
        if self._on_gpu:
            return float(sum(start.elapsed_time(end) for start, end in spans) / 1000)
        return float(sum(end - start for start, end in spans))

    def _mark_block(self, *_: Any) -> None:
        self._in_block = not self._in_block
        self._mark()

    def _mark_wait(self) -> None:
        if self._in_block:  # And not in the backward pass, or recomputing for it.
            self._mark()

    def _mark(self) -> None:
        if self._on_gpu:
            self._marks.append(event := torch.cuda.Event(enable_timing=True))
            event.record()
        else:
            self._marks.append(time.perf_counter())


class Speedometer:
    """Adds up the time of steps, leaving out pauses for evaluation and checkpoints."""

    def __init__(self) -> None:
        self._steps = self._tokens = 0
        self._seconds = 0.0
        self._since = time.perf_counter()

    def resume(self) -> None:
        """Leave out the time since the last lap."""
        self._since = time.perf_counter()

    def since_lap(self) -> float:
        return time.perf_counter() - self._since

    def lap(self, steps: int, tokens: int) -> float:
        """Count steps that have finished since the last lap, and return the time that they took."""
        started, self._since = self._since, time.perf_counter()
        self._steps += steps
        self._tokens += tokens
        self._seconds += self._since - started
        return self._since - started

    def read(self) -> tuple[float, float]:
        """Return the seconds a step and the tokens a second, since the last call."""
        speeds = self._seconds / self._steps, self._tokens / self._seconds
        self._steps, self._tokens, self._seconds = 0, 0, 0.0
        return speeds
