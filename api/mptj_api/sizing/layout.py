"""How a round's ranks divide the model and the batch among them."""

import math
from dataclasses import dataclass
from typing import Self

from mptj_api.spec import JobSpec


@dataclass(frozen=True)
class Layout:
    """The widths of a round's axes. Every rank takes its own share of each batch."""

    replicas: int
    """The number of whole copies of the model."""
    shards: int
    """The number of ranks that hold one copy together."""

    @classmethod
    def of(cls, spec: JobSpec, workers: int) -> Self:
        ranks = workers * spec.gpus_per_worker
        shards = {"none": 1, "hybrid": spec.gpus_per_worker}.get(spec.sharding.strategy, ranks)
        return cls(replicas=ranks // shards, shards=shards)

    @property
    def ranks(self) -> int:
        return self.replicas * self.shards

    def rows_per_share(self, rows: int) -> int:
        """Return the most rows that a rank takes of a batch."""
        return math.ceil(rows / self.ranks)
