"""Timing two things on a machine that is never quite the same twice."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from statistics import NormalDist, fmean, median, stdev
from typing import TypeVar

_Value = TypeVar("_Value")


def in_turns(
    ours: Callable[[], _Value], theirs: Callable[[], _Value], repeats: int
) -> tuple[list[_Value], list[_Value]]:
    """Ours, theirs, theirs, ours and so on, so that a drifting machine favours neither."""
    results: tuple[list[_Value], list[_Value]] = ([], [])
    for repeat in range(repeats):
        for side in (1, 0) if repeat % 2 else (0, 1):
            results[side].append((ours, theirs)[side]())
    return results


def ratio_margin(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Half the width of the 95% confidence interval of the ratio of two paired samples' means."""
    ratio = fmean(ours) / fmean(theirs)
    deviation = stdev(one - ratio * other for one, other in zip(ours, theirs, strict=True))
    return NormalDist().inv_cdf(0.975) * deviation / (fmean(theirs) * math.sqrt(len(ours)))


def median_step(runs: Iterable[list[float]], *, warm_up: int) -> float:
    """From the times at which each run's steps ended, less its first `warm_up` steps."""
    return median(end - start for ends in runs for start, end in pairwise(ends[warm_up - 1 :]))
