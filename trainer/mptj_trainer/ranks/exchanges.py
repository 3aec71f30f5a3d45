"""The collectives inside a block, by which ranks split a row's tokens or a block's experts.

The compiler sees only opaque operators, which find their process groups here. So every rank has
the same graphs, in every round, and a peer's compile cache serves them all.

An exchange makes ranks wait for each other, and passes one rank's error on to its peers. To tell a
slow or a wrong rank all the same, each exchange can be timed, and leaves a trace of what was sent.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

_SKETCH_VALUES = 16


@dataclass
class Exchanges:
    """This process's groups, and whoever watches their exchanges."""

    context: dist.ProcessGroup | None = None
    experts: dist.ProcessGroup | None = None
    context_places: list[int] = field(default_factory=list)
    """In a replay, the place that each rank of the group plays. So too for the experts' group."""
    expert_places: list[int] = field(default_factory=list)
    needed: Tensor | None = None
    """Which of this rank's tokens in the current pass are not padding, and so go to experts."""
    _trace: list[Tensor] | None = None
    _mark: Callable[[], None] | None = None

    @contextmanager
    def tracing(self) -> Iterator[list[Tensor]]:
        """Collect a sketch of all that is noted. A layout without exchanges notes nothing."""
        trace: list[Tensor] = []
        self._trace = trace if self.context or self.experts else None
        try:
            yield trace
        finally:
            self._trace = None

    def note(self, values: Tensor) -> None:
        if self._trace is not None:
            self._trace.append(_sketch(values))

    def mark_waits(self, mark: Callable[[], None] | None) -> None:
        """Have `mark` called before and after all work whose time depends on other ranks."""
        self._mark = mark

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if self._mark:
            self._mark()
        yield
        if self._mark:
            self._mark()

    def swap_parts(self, parts: Tensor) -> Tensor:
        self.note(parts)
        with self.waiting():
            places = self.context_places
            sent = parts[places] if places else parts
            received = parts.new_empty(parts.shape)
            dist.all_to_all_single(received, sent.contiguous(), group=self.context)
            del sent
            return received[players(places)] if places else received


def players(places: list[int]) -> list[int]:
    """Return the rank that plays each place, given the place that each rank plays."""
    return sorted(range(len(places)), key=places.__getitem__)


def _sketch(values: Tensor) -> Tensor:
    """Return a few sums, which change about as much as the values do, but not with the rows' order.

    A norm would not do: after a normalisation, even rubbish has the right one.
    """
    rows = values.abs()[:, None] if values.dim() == 1 else values
    columns = rows.sum([*range(rows.dim() - 1)], dtype=torch.float32)
    return F.pad(columns, (0, -len(columns) % _SKETCH_VALUES)).view(-1, _SKETCH_VALUES).sum(0)


EXCHANGES = Exchanges()


@torch.library.custom_op("mptj::swap_parts", mutates_args=())
def swap_parts(parts: Tensor) -> Tensor:
    """Send `parts[i]` to rank `i` of the context group, and return the part from each rank."""
    return EXCHANGES.swap_parts(parts)


swap_parts.register_fake(lambda parts: parts.new_empty(parts.shape))
swap_parts.register_autograd(lambda _ctx, gradient: swap_parts(gradient))
