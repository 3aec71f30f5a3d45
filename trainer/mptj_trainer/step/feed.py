"""A rank's share of each batch, cut into passes and read ahead of the step that needs it."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mptj_trainer.data import IGNORED, Rows
from mptj_trainer.ranks.world import World
from mptj_trainer.step.buckets import NO_BUCKETS, Buckets, PassPlan

_READ_AHEAD = 2

Pass = tuple[Tensor, Tensor, Tensor | None]
"""The inputs, targets and positions of one forward pass."""


@dataclass(frozen=True)
class Share:
    """Some rows, padded with rows that have no target so that all ranks run the same passes."""

    inputs: Tensor
    """Passes by rows by positions, like `targets` and `positions`."""
    targets: Tensor
    positions: Tensor | None
    target_count: int
    token_count: int
    batch: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """The numbers of the whole batch's rows."""
    lengths: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """The length of each real row, up to its last target."""
    plan: PassPlan = ()
    """The passes to cut unpacked rows to. Without a plan, passes are as `inputs` has them."""

    def cut_to(self, plan: PassPlan) -> "Share":
        return replace(self, plan=plan)

    @property
    def workload(self) -> int:
        """The tokens that the time of this share's passes grows with."""
        return sum(rows * length for rows, length in self.plan) or self.token_count

    def passes(self, device: torch.device) -> list[Pass]:
        if self.plan:
            return self._cut_passes(device)
        inputs = self.inputs.to(device, non_blocking=True)
        targets = self.targets.to(device, non_blocking=True)
        if self.positions is None:
            return [(*pair, None) for pair in zip(inputs, targets, strict=True)]
        positions = self.positions.to(device, non_blocking=True)
        return list(zip(inputs, targets, positions, strict=True))

    def in_row_order(self, figures: Tensor) -> Tensor:
        """Reorder a table with a line for each row of `passes` to have the rows of `inputs`."""
        if not self.plan:
            return figures
        order = _ready_for(figures.device, self._longest_first)
        table = figures.new_zeros(self.inputs.shape[:2].numel(), *figures.shape[1:])
        order = order.to(figures.device, non_blocking=True)
        return table.index_copy_(0, order, figures[: len(order)])

    @property
    def _longest_first(self) -> NDArray[np.int64]:
        return np.argsort(-self.lengths, kind="stable")

    def _cut_passes(self, device: torch.device) -> list[Pass]:
        def cut(whole: Tensor, filler: int) -> Iterator[Tensor]:
            source, waiting = whole.flatten(0, 1).numpy(), self._longest_first
            for rows, length in self.plan:
                part = _padded(source[waiting[:rows], :length], rows, filler)
                yield _ready_for(device, part).to(device, non_blocking=True)
                waiting = waiting[rows:]

        pairs = zip(cut(self.inputs, 0), cut(self.targets, IGNORED), strict=True)
        return [(inputs, targets, None) for inputs, targets in pairs]


class Feed:
    def __init__(
        self, rows: Rows, world: World, micro_batch_size: int, buckets: Buckets = NO_BUCKETS
    ) -> None:
        self._widest_pass = max((shape.rows for shape in buckets.shapes), default=micro_batch_size)
        self._rows, self._world, self._micro = rows, world, micro_batch_size

    def shares(self, batches: Iterable[NDArray[np.int64]]) -> Iterator[Share]:
        """This rank's share of each global batch of row numbers."""
        # Lazy, so that the reader's thread also draws the rows.
        shares = (self.share(batch, self._world.rank) for batch in batches)
        with ThreadPoolExecutor(1, thread_name_prefix="feed") as reader:
            ahead = deque(reader.submit(next, shares, None) for _ in range(_READ_AHEAD))
            while share := ahead.popleft().result():
                ahead.append(reader.submit(next, shares, None))
                yield share

    def all_rows(self) -> Iterator[Share]:
        """Every row once, as many at a time as the widest pass takes."""
        count, each = len(self._rows), self._widest_pass * self._world.size
        return self.shares(np.arange(i, min(i + each, count)) for i in range(0, count, each))

    def share(self, indices: NDArray[np.int64], rank: int) -> Share:
        world = self._world
        batch = self._rows.batch(indices[rank :: world.size].tolist())
        passes = math.ceil(len(indices) / (world.size * self._micro))
        length, trained = batch.inputs.shape[1], batch.targets != IGNORED

        def padded(array: NDArray[np.int64], filler: int | NDArray[np.int64]) -> Tensor:
            whole = _padded(array, passes * self._micro, filler)
            return _ready_for(world.device, whole).view(passes, self._micro, length)

        return Share(
            inputs=padded(batch.inputs, 0),
            targets=padded(batch.targets, IGNORED),
            positions=(
                None if batch.positions is None else padded(batch.positions, np.arange(length))
            ),
            target_count=int(trained.sum()),
            token_count=batch.tokens,
            batch=indices,
            lengths=length - trained[:, ::-1].argmax(1),
        )


def _padded(
    array: NDArray[np.int64], rows: int, filler: int | NDArray[np.int64]
) -> NDArray[np.int64]:
    whole = np.empty((rows, array.shape[1]), dtype=np.int64)
    whole[: len(array)], whole[len(array) :] = array, filler
    return whole


def _ready_for(device: torch.device, array: NDArray[np.int64]) -> Tensor:
    """A host tensor that can be copied to the device with no wait."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    with torch.cuda.device(device):  # The reader thread's own would be GPU 0.
        return tensor.pin_memory()
