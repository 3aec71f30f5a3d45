"""Small reductions among the ranks' hosts, over gloo, that never wait for a GPU.

A gloo group connects each rank to every other, and each rank fetches every address from the store.
So a world above `FAN_IN` ranks is a tree of small groups, in which the store requests and sockets
of a rank, and the hops of a reduction, grow only with the tree's depth.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import HashStore, PrefixStore, ProcessGroupGloo, Store

FAN_IN = 8
"""The most ranks in a group, unless one worker has more."""

_Wait = Callable[[], object]


def groups_of(rank: int, size: int, local_size: int) -> Iterator[range]:
    """The members of each group that a rank is in, from the tree's leaves up.

    A lowest group is whole workers. The first member of each group stands for it in the next level.
    """
    stride, span = 1, local_size * max(FAN_IN // local_size, 1)
    while stride < size and rank % stride == 0:
        first = rank - rank % span
        if len(members := range(first, min(first + span, size), stride)) > 1:
            yield members
        stride, span = span, span * FAN_IN


class HostGroup:
    """All ranks of a round. They must begin the same reductions in the same order.

    Making the group waits for this rank's neighbours. A peer's death raises gloo's error.
    """

    def __init__(
        self, store: Store, *, rank: int, size: int, local_size: int, timeout: timedelta
    ) -> None:
        self._rank, self._size = rank, size
        groups = {}
        for members in groups_of(rank, size, local_size):
            own_keys = PrefixStore(f"{members.start}+{members.step}", store)
            groups[members] = ProcessGroupGloo(own_keys, members.index(rank), len(members), timeout)
        self._whole: Any = groups.pop(range(size), None)
        self._tree = _Tree(rank, groups, timeout) if groups else None

    def begin(self, values: Tensor) -> _Wait:
        """Begin to sum a CPU tensor in place. Returns a call that waits."""
        if self._tree:
            return self._tree.begin(values.view(-1), values.numel())
        return self._whole.allreduce(values).wait if self._whole else lambda: None

    def begin_numbers(
        self, sums: Sequence[int], maxima: Sequence[int] = ()
    ) -> Callable[[], list[int]]:
        """Begin one reduction of whole numbers. The call returns their sums, then their maxima."""
        if self._size == 1 or not (sums or maxima):
            return lambda: [*sums, *maxima]
        first, width = len(sums), len(maxima)
        if self._tree:
            values = torch.tensor([*sums, *maxima], dtype=torch.int64)
            wait = self._tree.begin(values, first)
        else:  # A sum carries the maxima too, since each rank has a place of its own for them.
            places = [number * (i == self._rank) for i in range(self._size) for number in maxima]
            values = torch.tensor([*sums, *places], dtype=torch.int64)
            wait = self.begin(values)

        def results() -> list[int]:
            wait()
            found = values.tolist()
            return found[:first] + [max(found[first + i :: width]) for i in range(width)]

        return results

    def gather(self, own: Tensor) -> Tensor:
        """Every rank's CPU tensor, stacked in the order of the ranks."""
        stacked = own.new_zeros(self._size, *own.shape)
        stacked[self._rank] = own
        self.begin(stacked)()
        return stacked


class _Tree:
    """One rank's links in the tree, and a thread that passes values up them and results down."""

    def __init__(self, rank: int, groups: dict[range, ProcessGroupGloo], timeout: timedelta):
        self._parent: Any = None
        self._children: list[tuple[Any, int]] = []
        """Each is a group, and a rank within that group."""
        for members, group in groups.items():
            if rank == members.start:
                self._children += [(group, child) for child in range(1, len(members))]
            else:
                self._parent = group
        self._failure = ""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="host-group")
        # The agent finds a hung rank by comparing the flight recorder's counts of collectives.
        # The recorder ignores the tree's sends, so a group of one counts each reduction.
        self._counter: Any = ProcessGroupGloo(HashStore(), 0, 1, timeout)

    def begin(self, values: Tensor, summed: int) -> _Wait:
        """Begin to reduce a vector in place: `summed` sums, and maxima for the rest."""
        self._counter.barrier()
        return self._thread.submit(self._reduce_or_hang_up, values, summed).result

    def _reduce_or_hang_up(self, values: Tensor, summed: int) -> None:
        """After a failure, close all links, so that ranks far from a dead one fail too."""
        if not self._failure:
            try:
                return self._reduce(values, summed)
            except RuntimeError as error:
                # Only the text is kept: the traceback would hold the groups and their sockets.
                self._failure, self._parent, self._children = str(error), None, []
        raise RuntimeError(self._failure)

    def _reduce(self, values: Tensor, summed: int) -> None:
        parts = [torch.empty_like(values) for _ in self._children]
        pairs = zip(self._children, parts, strict=True)
        _wait_for([group.recv([part], child, 0) for (group, child), part in pairs])
        for part in parts:
            values[:summed].add_(part[:summed])
            values[summed:].clamp_(min=part[summed:])
        if self._parent:
            self._parent.send([values], 0, 0).wait()
            self._parent.recv([values], 0, 0).wait()
        # The last children have the most ranks below them.
        _wait_for([group.send([values], child, 0) for group, child in reversed(self._children)])


def _wait_for(transfers: list[Any]) -> None:
    for transfer in transfers:
        transfer.wait()
