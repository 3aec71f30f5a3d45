"""What the operator and `mptj plan` both know of a pool: its names and its GPU."""

from collections.abc import Iterable
from typing import TypeVar

from mptj_api.wire import Record


class NamedPool(Record):
    name: str
    family: str | None = None
    """A name that it shares with pools of like GPUs."""
    gpu: str | None = None
    """A catalogue entry. Without one, workers train on CPUs."""


_Pool = TypeVar("_Pool", bound=NamedPool)


def matching(name: str, pools: Iterable[_Pool]) -> list[_Pool]:
    """The pools that an entry of `spec.pools` stands for, in their own order."""
    return [pool for pool in pools if name in (pool.name, pool.family)]
