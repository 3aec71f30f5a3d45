"""Telling a round that is stuck from one that is slow. Pure: the caller says how time passes."""

from dataclasses import dataclass

from mptj_api.protocol import Activity
from mptj_api.spec import RecoverySpec
from mptj_trainer.ranks.channel import HEARTBEAT_SECONDS, LAUNCHER, RankEvent

_PASSES = (Activity.TRAINING, Activity.EVALUATING)
_SILENT_SECONDS = 6 * HEARTBEAT_SECONDS


@dataclass(frozen=True)
class Stall:
    message: str
    seconds: float
    frozen: bool
    """A rank here has stopped running altogether. Otherwise it may just be waiting for a peer."""


@dataclass
class _Rank:
    activity: Activity = Activity.STARTING
    silent_seconds: float = 0


class Watchdog:
    """Only work resets the clock. Heartbeats show which rank is to blame, and no more."""

    def __init__(self, recovery: RecoverySpec) -> None:
        self._recovery = recovery
        self._ranks: dict[int, _Rank] = {}
        self._idle_seconds = 0.0

    def hear(self, event: RankEvent) -> None:
        if event.rank == LAUNCHER:
            return
        rank = self._ranks.setdefault(event.rank, _Rank())
        rank.silent_seconds = 0
        rank.activity = event.activity or rank.activity
        if event.worked:
            self._idle_seconds = 0

    def hear_answer(self, number: int) -> None:
        """A rank that answers is not frozen, though Python's lock may hold up its heartbeats."""
        if rank := self._ranks.get(number):
            rank.silent_seconds = 0

    @property
    def stall_suspected(self) -> bool:
        """Whether work has paused, or a rank been silent, for long enough to look into it."""
        longest = max([self._idle_seconds, *(r.silent_seconds for r in self._ranks.values())])
        return longest >= self._recovery.stall_timeout_seconds / 4

    def forget(self, rank: int) -> None:
        self._ranks.pop(rank, None)

    def pass_time(self, seconds: float) -> None:
        self._idle_seconds += seconds
        for rank in self._ranks.values():
            rank.silent_seconds += seconds

    def stall(self) -> Stall | None:
        """The stall that ends the round, if it has come to that."""
        stall_timeout = self._recovery.stall_timeout_seconds
        if self._idle_seconds < stall_timeout:
            return None
        if frozen := self.frozen(stall_timeout):
            return frozen
        activities = [rank.activity for rank in self._ranks.values()] or [Activity.STARTING]
        slow = [activity for activity in activities if activity not in _PASSES]
        limit, field = stall_timeout, "stallTimeoutSeconds"
        if slow:
            limit, field = self._recovery.startup_timeout_seconds, "startupTimeoutSeconds"
        if self._idle_seconds < limit:
            return None
        doing = (slow or activities)[0]
        message = f"No work was done for {limit} s while {doing} (recovery.{field})."
        # A rank's last heartbeat may have come just after the last work.
        return self.frozen(limit / 2) or Stall(message, self._idle_seconds, frozen=False)

    def frozen(self, seconds: float) -> Stall | None:
        """A rank that has given no sign of life for so long."""
        for number, rank in self._ranks.items():
            if rank.silent_seconds >= max(seconds, _SILENT_SECONDS):
                silent = rank.silent_seconds
                message = f"Rank {number} froze while {rank.activity}: silent for {silent:.0f} s."
                return Stall(message, silent, frozen=True)
        return None
