"""A rank's share of each batch, cut into passes and read ahead of the step that needs it."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mptj_trainer.data import IGNORED, Rows
from mptj_trainer.ranks.world import World

_READ_AHEAD = 2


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

    def passes(self, device: torch.device) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        inputs = self.inputs.to(device, non_blocking=True)
        targets = self.targets.to(device, non_blocking=True)
        if self.positions is None:
            return [(*pair, None) for pair in zip(inputs, targets, strict=True)]
        positions = self.positions.to(device, non_blocking=True)
        return list(zip(inputs, targets, positions, strict=True))


class Feed:
    def __init__(self, rows: Rows, world: World, micro_batch_size: int) -> None:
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
        """Every row once, a pass at a time."""
        count, each = len(self._rows), self._micro * self._world.size
        return self.shares(np.arange(i, min(i + each, count)) for i in range(0, count, each))

    def share(self, indices: NDArray[np.int64], rank: int) -> Share:
        world = self._world
        batch = self._rows.batch(indices[rank :: world.size].tolist())
        passes = math.ceil(len(indices) / (world.size * self._micro))
        length = batch.inputs.shape[1]

        def padded(array: NDArray[np.int64], filler: int | NDArray[np.int64]) -> Tensor:
            whole = np.empty((passes * self._micro, length), dtype=np.int64)
            whole[: len(array)], whole[len(array) :] = array, filler
            tensor = torch.from_numpy(whole).view(passes, self._micro, length)
            if world.device.type == "cpu":
                return tensor
            with torch.cuda.device(world.device):  # This thread's own would be GPU 0.
                return tensor.pin_memory()

        return Share(
            inputs=padded(batch.inputs, 0),
            targets=padded(batch.targets, IGNORED),
            positions=(
                None if batch.positions is None else padded(batch.positions, np.arange(length))
            ),
            target_count=int((batch.targets != IGNORED).sum()),
            token_count=batch.tokens,
            batch=indices,
        )
