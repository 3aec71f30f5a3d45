"""A matrix product whose answer is known, and how long a device takes over it."""

import math
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mptj_api.spec import Mode, compute_dtype
from mptj_trainer.model.precision import DTYPES
from mptj_trainer.ranks.faults import WrongResultError

_SIDES = {"cuda": 4096, "cpu": 192}
_PERIODS = 61, 67
"""The rows of each factor repeat, so the host needs only a corner of the answer. As these are
primes, a kernel's tiles still differ."""
_LARGEST = 15
"""FP8 holds every whole number up to here."""
_TERMS = 17
"""So no sum, however it is split or ordered, passes 256, up to which BF16 holds them all."""
_LEAST_RUNS = 3
_QUEUED = 4


def best_seconds(
    mode: Mode, device: torch.device, seconds: float, *, rowwise: bool = False
) -> float:
    """Multiply for about so long, and give the shortest time. Each result must be exact."""
    left, right, answer = _problem(mode, device)
    result = torch.empty_like(answer)
    shapes = ((len(result), 1), (1, len(result))) if rowwise else ((), ())
    scales = [torch.ones(shape, device=device) for shape in shapes]
    best, runs, deadline = math.inf, 0, time.monotonic() + seconds
    while runs < _LEAST_RUNS or time.monotonic() < deadline:
        result.zero_()
        best = min(best, _timed(partial(_multiply, left, right, result, scales), device))
        # Counting the wrong ones would pass a device that answers every question with zero.
        if wrong := answer.numel() - int(torch.count_nonzero(result == answer)):
            raise WrongResultError(
                f"{_name(device)} got {wrong:,} of {answer.numel():,} values wrong, in a known "
                f"{mode} product."
            )
        runs += 1
    return best


def _name(device: torch.device) -> str:
    if device.type == "cpu":
        return "the CPU"
    return f"GPU {device.index} ({torch.cuda.get_device_name(device)})"


def _problem(mode: Mode, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    side, dice = _SIDES[device.type], torch.Generator().manual_seed(0)
    left = torch.randint(-_LARGEST, _LARGEST + 1, (_PERIODS[0], side), generator=dice)
    places = torch.randint(side, (_PERIODS[1], _TERMS), generator=dice)
    signs = 2 * torch.randint(2, places.shape, generator=dice) - 1
    right = left.new_zeros(_PERIODS[1], side).scatter_add_(1, places, signs).clamp_(-1, 1)
    rows, columns = (torch.arange(side, device=device) % period for period in _PERIODS)
    dtype = DTYPES[compute_dtype(mode)]

    def factor(values: Tensor, order: Tensor) -> Tensor:
        whole = values.to(device, dtype)[order]
        if mode != "fp8":
            return whole
        narrow = whole.to(_fp8_of(device))
        return narrow if device.type == "cuda" else narrow.to(dtype)  # A CPU emulates FP8.

    answer = (left @ right.T).to(device, dtype)[rows][:, columns].contiguous()
    return factor(left, rows), factor(right, columns).T, answer


def _fp8_of(device: torch.device) -> torch.dtype:
    on_amd = device.type == "cuda" and torch.version.hip
    is_mi300 = on_amd and torch.cuda.get_device_capability(device) == (9, 4)
    return torch.float8_e4m3fnuz if is_mi300 else torch.float8_e4m3fn


def _multiply(left: Tensor, right: Tensor, result: Tensor, scales: list[Tensor]) -> None:
    if left.dtype == result.dtype:
        torch.mm(left, right, out=result)
    else:
        torch._scaled_mm(left, right, scales[0], scales[1], out_dtype=result.dtype, out=result)


def _timed(work: Callable[[], None], device: torch.device) -> float:
    """By clocks that leave out the time for which a busy host runs something else."""
    if device.type == "cpu":
        began = time.thread_time()
        work()
        return time.thread_time() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # The host queues the rest meanwhile, so its own speed does not count.
    start.record()
    for _ in range(_QUEUED):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / _QUEUED
