"""What a job has cost, in GPU-seconds. Status changes only when the number of its GPUs does."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import Self

from pydantic import Field

from mptj_api.wire import Record


class Usage(Record):
    """The job's GPU time, by pool. The times never go down."""

    gpu_seconds: dict[str, float] = Field(default_factory=dict)
    """GPU time held by scheduled pods, training or not, up to `since`."""
    kept_gpu_seconds: dict[str, float] = Field(default_factory=dict)
    """GPU time spent on steps that were kept."""
    gpus: dict[str, int] = Field(default_factory=dict)
    """The GPUs that the job holds now."""
    since: datetime | None = None
    """When `gpus` last changed."""
    counted_seconds: float = 0
    """The most that `clocks.keptSeconds` has been: steps that are redone count once."""

    def gpu_seconds_at(self, now: datetime) -> dict[str, float]:
        seconds = max((now - (self.since or now)).total_seconds(), 0)
        total = Counter(self.gpu_seconds)
        total.update({pool: gpus * seconds for pool, gpus in self.gpus.items()})
        return dict(total)

    def holding(self, gpus: Mapping[str, int], now: datetime) -> Self:
        if gpus == self.gpus:
            return self
        return self.but(gpu_seconds=self.gpu_seconds_at(now), gpus=dict(gpus), since=now)

    def keeping(self, kept_seconds: float, pool: str, gpus: int, now: datetime) -> Self:
        """Add kept time. A worker reports `kept_seconds`, so it is capped by the time held."""
        if not gpus or kept_seconds <= self.counted_seconds:
            return self
        before = self.kept_gpu_seconds.get(pool, 0)
        kept = before + gpus * (kept_seconds - self.counted_seconds)
        kept = max(min(kept, self.gpu_seconds_at(now).get(pool, 0)), before)
        return self.but(
            kept_gpu_seconds=self.kept_gpu_seconds | {pool: kept}, counted_seconds=kept_seconds
        )
