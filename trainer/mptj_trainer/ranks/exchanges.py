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
from torch import Tensor


@dataclass
class Trace:
    """The norm of all that this rank sent in a step, in order."""

    norms: list[Tensor] = field(default_factory=list)
    of_experts: list[bool] = field(default_factory=list)
    """For each norm, whether it is of this rank's experts' work, and not of its own tokens'."""


@dataclass
class Exchanges:
    """This process's groups, and whoever watches their exchanges."""

    context: dist.ProcessGroup | None = None
    experts: dist.ProcessGroup | None = None
    rotation: int = 0
    """Each rank of the context group plays the rank so many places after it, in a replay."""
    _trace: Trace | None = None
    _mark: Callable[[], None] | None = None

    @contextmanager
    def tracing(self) -> Iterator[Trace]:
        """Trace a step. The trace stays empty in a layout without exchanges."""
        trace = Trace()
        self._trace = trace if self.context or self.experts else None
        try:
            yield trace
        finally:
            self._trace = None

    def note(self, values: Tensor, *, of_experts: bool = False) -> None:
        if self._trace is not None:
            self._trace.norms.append(torch.linalg.vector_norm(values, dtype=torch.float32))
            self._trace.of_experts.append(of_experts)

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
            sent = parts.roll(-self.rotation, 0) if self.rotation else parts
            received = parts.new_empty(parts.shape)
            dist.all_to_all_single(received, sent.contiguous(), group=self.context)
            del sent
            return received.roll(self.rotation, 0) if self.rotation else received


EXCHANGES = Exchanges()


@torch.library.custom_op("mptj::swap_parts", mutates_args=())
def swap_parts(parts: Tensor) -> Tensor:
    """Send `parts[i]` to rank `i` of the context group, and return the part from each rank."""
    return EXCHANGES.swap_parts(parts)


swap_parts.register_fake(lambda parts: parts.new_empty(parts.shape))
swap_parts.register_autograd(lambda _ctx, gradient: swap_parts(gradient))
