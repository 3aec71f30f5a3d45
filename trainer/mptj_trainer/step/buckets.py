"""Length buckets: the few shapes of pass in which unpacked rows are computed with little padding.

A compiled model has a graph for each shape, so the shapes are fixed for a round. All ranks run the
same passes: they wait for each other anyway, and so they also compile at the same time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from transformers import PretrainedConfig

from mptj_api.sizing.layout import Layout
from mptj_api.spec import JobSpec

MAX_LENGTHS = 8
TILE = 128
"""The shortest length, and a divisor of the others. Attention kernels work in such tiles."""
_PASS_TOKENS = 8192
"""Enough tokens to keep a GPU busy. In a larger pass, one long row would pad more short rows."""
_PASS_OVERHEAD_TOKENS = 1024
"""The cost of one more pass, which gathers the weights again, as a number of tokens."""


class PassShape(NamedTuple):
    rows: int
    length: int


PassPlan = tuple[PassShape, ...]
"""A share's passes. Its rows fill them in order of length, the longest first."""


@dataclass(frozen=True)
class Buckets:
    """The shapes that a pass may have, by rising length. With none, no pass is cut."""

    shapes: tuple[PassShape, ...] = ()

    @classmethod
    def within(
        cls,
        full: PassShape,
        share_rows: int,
        max_rows: int | None = None,
        chunk: int = 0,
        context: int = 1,
    ) -> Self:
        """Return buckets whose passes have no more tokens than `full`, which is known to fit.

        `share_rows` is the most rows that a rank has in a step. The model itself pads each row to
        a multiple of `chunk` tokens, as Mamba's scan does. `context` ranks split each row.
        """
        tile = max(TILE, chunk)
        if full.length <= tile:
            return cls()
        tokens, shapes = min(full.rows * full.length, context * _PASS_TOKENS), {full}
        for length in _lengths(full.length, tile):
            most = min(max(tokens // length, 1), max_rows or share_rows)
            shapes.add(PassShape(math.ceil(share_rows / math.ceil(share_rows / most)), length))
        return cls(tuple(sorted(shapes, key=lambda shape: (shape.length, shape.rows))))

    def demand(self, row_lengths: NDArray[np.int64]) -> list[int]:
        """Count, for each shape, the rows that are too long for the shapes before it."""
        shorter = [0, *(shape.length for shape in self.shapes)][:-1]
        return [int((row_lengths > length).sum()) for length in shorter]

    def plan(self, demand: Sequence[int]) -> PassPlan:
        """Return the cheapest passes that meet a demand. All ranks' maximum suits every rank."""
        count = max(demand, default=0)
        # From each row to the last: the least cost, and the first pass of that plan.
        best: dict[int, tuple[int, PassShape]] = {}

        def cost(row: int, shape: PassShape) -> int:
            rest = best[row + shape.rows][0] if row + shape.rows < count else 0
            return shape.rows * shape.length + _PASS_OVERHEAD_TOKENS + rest

        for row in reversed(range(count)):
            shortest = sum(row < rows for rows in demand) - 1
            best[row] = min((cost(row, shape), shape) for shape in self.shapes[shortest:])
        passes, row = [], 0
        while row < count:
            passes.append(best[row][1])
            row += passes[-1].rows
        return tuple(passes)


def buckets_for(
    spec: JobSpec, config: PretrainedConfig, layout: Layout, micro_batch_size: int
) -> Buckets:
    """Return a round's buckets, or none if rows are packed."""
    length, training, text = spec.data.sequence_length, spec.training, config.get_text_config()
    if spec.data.packing:
        return Buckets()
    return Buckets.within(
        PassShape(micro_batch_size, length),
        share_rows=layout.rows_per_share(training.batch_size),
        max_rows=training.micro_batch_size,
        chunk=getattr(text, "mamba_chunk_size", 0) or getattr(text, "chunk_size", 0) or 0,
        context=layout.context,
    )


def _lengths(longest: int, tile: int) -> set[int]:
    """Return lengths from one tile to `longest`, evenly spread on a logarithmic scale."""
    ratio = longest / tile
    gaps = min(math.ceil(math.log2(ratio)), MAX_LENGTHS - 1)
    return {tile * round(ratio ** (gap / gaps)) for gap in range(gaps)} | {longest}
