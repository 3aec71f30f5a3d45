"""How a round's ranks divide the model and the batch among them."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from mptj_api.protocol.figures import Widths
from mptj_api.spec import JobSpec


@dataclass(frozen=True)
class Layout:
    """The widths of a round's axes.

    Weights are stored by `replicas` and `shards` alone. `context` and `expert` regroup the same
    ranks for a pass, each into runs of neighbours, and so change no checkpoint.
    """

    replicas: int
    """The number of whole copies of the model."""
    shards: int
    """The number of ranks that hold one copy together."""
    context: int = 1
    """The number of ranks that split each row's tokens."""
    expert: int = 1
    """The number of ranks that split each block's experts."""

    @classmethod
    def of(cls, spec: JobSpec, workers: int, *, context: int = 1, expert: int = 1) -> Self:
        ranks = workers * spec.gpus_per_worker
        shards = {"none": 1, "hybrid": spec.gpus_per_worker}.get(spec.sharding.strategy, ranks)
        return cls(replicas=ranks // shards, shards=shards, context=context, expert=expert)

    @property
    def ranks(self) -> int:
        return self.replicas * self.shards

    @property
    def data(self) -> int:
        """The number of shares that a batch's rows are dealt into."""
        return self.ranks // self.context

    @property
    def widths(self) -> Widths:
        return Widths(data=self.data, context=self.context, expert=self.expert)

    @property
    def nests(self) -> bool:
        """Whether each group of the narrower axis lies within one group of the wider axis."""
        return max(self.context, self.expert) % min(self.context, self.expert) == 0

    def moved(self, rank: int, shift: int) -> int:
        """Return the rank so many places later. Counting wraps in each group, to keep it whole.

        Unless the layout `nests`, `shift` must be a multiple of both widths.
        """
        narrow, wide = min(self.context, self.expert), math.lcm(self.context, self.expert)
        spans = pairwise((1, narrow, wide, self.ranks))
        return sum((rank // unit + shift // unit) * unit % whole for unit, whole in spans)

    def rows_per_share(self, rows: int) -> int:
        """Return the most rows that a rank takes of a batch."""
        return math.ceil(rows / self.data)

    def stretch(self, length: int) -> int:
        """Return the tokens that a rank takes of a row."""
        return math.ceil(length / self.context)


@dataclass(frozen=True)
class HeadShare:
    """The attention heads that each rank of a split row computes. All ranks get as many.

    Key heads are repeated until no rank's queries need another rank's keys, and empty heads fill up
    the last ranks.
    """

    queries: int
    keys: int
    key_copies: int

    @classmethod
    def of(cls, queries: int, keys: int, context: int) -> Self:
        own, per_key = math.ceil(queries / context), max(queries // keys, 1)
        per_copy = math.gcd(own, per_key)
        return cls(queries=own, keys=own // per_copy, key_copies=per_key // per_copy)
