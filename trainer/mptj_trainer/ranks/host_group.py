"""Small reductions among the ranks' hosts, over gloo, that never wait for a GPU."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class HostGroup:
    """All ranks of a round. They must begin the same reductions in the same order."""

    def __init__(self, *, rank: int, size: int, timeout: timedelta) -> None:
        self._rank, self._size = rank, size
        self._whole: Any = dist.new_group(backend="cpu:gloo", timeout=timeout)

    def begin(self, values: Tensor) -> Callable[[], object]:
        """Begin to sum a CPU tensor in place. Returns a call that waits."""
        wait: Callable[[], object] = self._whole.allreduce(values).wait
        return wait

    def begin_numbers(
        self, sums: Sequence[int], maxima: Sequence[int] = ()
    ) -> Callable[[], list[int]]:
        """Begin one reduction of whole numbers. The call returns their sums, then their maxima."""
        if self._size == 1 or not (sums or maxima):
            return lambda: [*sums, *maxima]
        # A sum carries the maxima too, since each rank has a place of its own for them.
        places = [number * (i == self._rank) for i in range(self._size) for number in maxima]
        values = torch.tensor([*sums, *places], dtype=torch.int64)
        wait = self.begin(values)

        def results() -> list[int]:
            wait()
            found, first, width = values.tolist(), len(sums), len(maxima)
            return found[:first] + [max(found[first + i :: width]) for i in range(width)]

        return results

    def gather(self, own: Tensor) -> Tensor:
        """Every rank's CPU tensor, stacked in the order of the ranks."""
        stacked = own.new_zeros(self._size, *own.shape)
        stacked[self._rank] = own
        self.begin(stacked)()
        return stacked
