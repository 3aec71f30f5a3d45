"""Which rows each step trains on, and which are held out.

Everything here is integer arithmetic on the arguments, with no random generator whose stream a
library could change. Changing a constant changes the samples of every run that resumes.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

_Words = NDArray[np.uint64]
_ROUNDS = 8
_LEAST_HALF_BITS = 3
"""A Feistel network over fewer bits reaches too few of the permutations."""


def steps_for(epochs: float, row_count: int, batch_size: int) -> int:
    """The steps that so many passes over the rows take."""
    return -(-_samples(epochs, row_count) // batch_size)


def step_rows(
    row_count: int, *, seed: int, step: int, batch_size: int, epochs: float | None
) -> NDArray[np.int64]:
    """The rows of a step, counted from 1. Each epoch visits every row once, in a new order."""
    start, end = (step - 1) * batch_size, step * batch_size
    if epochs is not None:
        end = max(start, min(end, _samples(epochs, row_count)))
    epoch, place = np.divmod(np.arange(start, end, dtype=np.uint64), np.uint64(row_count))
    keys = _mix(_mix(np.full_like(epoch, seed)) + epoch)
    return _permute(place, row_count, keys).astype(np.int64)


@dataclass(frozen=True)
class Holdout:
    """Cuts the rows into `held` equal stretches, and holds out one row of each.

    So sorted data is sampled from end to end. The row's place in its stretch is scrambled, so
    data that repeats with the stretch's period is sampled fairly too.
    """

    total: int
    held: int

    def held_row(self, index: int) -> int:
        start, end = (edge * self.total // self.held for edge in (index, index + 1))
        return start + int(_mix(np.array([index], np.uint64))[0]) % (end - start)

    def kept_row(self, index: int) -> int:
        stretch = ((index + 1) * self.held - 1) // (self.total - self.held)
        row = index + stretch
        return row + (row >= self.held_row(stretch))


def _samples(epochs: float, row_count: int) -> int:
    # As the decimal that was typed: in binary, 1.1 epochs of 100 rows are more than 110.
    return math.ceil(Fraction(str(epochs)) * row_count)


def _mix(words: _Words) -> _Words:
    """The SplitMix64 hash."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _permute(places: _Words, size: int, keys: _Words) -> _Words:
    """A keyed bijection of range(size): a Feistel network, applied until it lands in range."""
    half = np.uint64(max(_LEAST_HALF_BITS, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    result = places.copy()
    pending = np.arange(len(places))
    while len(pending):
        left, right, key = result[pending] >> half, result[pending] & mask, keys[pending]
        for _ in range(_ROUNDS):
            key = _mix(key)
            left, right = right, (left + _mix(right ^ key)) & mask
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= size]
    return result
