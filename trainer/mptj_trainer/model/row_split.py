"""A rank's stretch of each row's tokens, where several ranks split the row."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from mptj_trainer.ranks.exchanges import swap_parts


class RowSplit:
    """Moves tensors between whole rows and a stretch. With a width of 1, the two are the same."""

    def __init__(self) -> None:
        self.width = 1
        self.length = 0
        """The length of the current pass's whole rows, with their padding."""
        self._place = torch.zeros(1, dtype=torch.int64)
        """This rank's stretch. As a number in a graph, it would give each rank its own graphs."""

    def start(self, width: int, device: torch.device) -> None:
        self.width, self._place = width, self._place.to(device)

    def take(self, stretch: int) -> None:
        self._place.fill_(stretch)

    @contextmanager
    def undone(self) -> Iterator[None]:
        width, self.width = self.width, 1
        try:
            yield
        finally:
            self.width = width

    def padded(self, rows: Tensor, filler: int) -> Tensor:
        """Lengthen rows until the width divides them."""
        missing = -rows.size(1) % self.width
        return F.pad(rows, (0, missing), value=filler) if missing else rows

    def own(self, whole: Tensor, dim: int = 1) -> Tensor:
        """Return this rank's stretch of whole rows."""
        if self.width == 1:
            return whole
        dim %= whole.dim()
        stretches: Tensor = torch.unflatten(whole, dim, (self.width, -1))
        return stretches.index_select(dim, self._place).squeeze(dim)

    def whole(self, stretch: Tensor) -> Tensor:
        """Return whole rows, from every rank's stretch of them."""
        return stretch if self.width == 1 else self._all(stretch).movedim(0, 1).flatten(1, 2)

    def add_up(self, values: Tensor) -> Tensor:
        return values if self.width == 1 else self._all(values).sum(0)

    def _all(self, values: Tensor) -> Tensor:
        of_each_rank: Tensor = swap_parts(values.expand(self.width, *values.shape))
        return of_each_rank
