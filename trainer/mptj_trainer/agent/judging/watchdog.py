"""Telling a round that is stuck from one that is slow. Pure: the caller says how time passes."""

from dataclasses import dataclass

from mptj_api.protocol.up import Activity
from mptj_api.spec import RecoverySpec
from mptj_trainer.ranks.channel import HEARTBEAT_SECONDS, LAUNCHER, RankEvent

_PASSES = (Activity.TRAINING, Activity.EVALUATING)
_SILENT_SECONDS = 6 * HEARTBEAT_SECONDS
_MEASURED_STEPS = 10
_TIMES_LONGEST_PAUSE = 10
_LEAST_STALL_SECONDS = 30
"""Longer than it takes to find a peer that can't be reached, which is the better explanation."""
_FROZEN_SECONDS = 10
_TIMES_PLANNED_PASS = 10
"""The plan's estimate is for an H100 at its best, and a round's start may hold several passes."""


@dataclass(frozen=True)
class Stall:
    message: str
    seconds: float
    frozen: bool
    """A rank here has stopped running altogether. Otherwise it may just be waiting for a peer."""
    early_at_step: int | None = None
    """The last finished step, if the spec's timeout has not passed."""


@dataclass
class _Rank:
    activity: Activity = Activity.STARTING
    silent_seconds: float = 0


class Watchdog:
    """Times a round's pauses. Work or a wait for storage ends one; heartbeats show who froze."""

    def __init__(self, recovery: RecoverySpec, patient_until_step: int | None) -> None:
        self.recovery = recovery
        """The timeouts. New ones also apply to the pause that is under way."""
        self._patient_until_step = patient_until_step
        self._ranks: dict[int, _Rank] = {}
        self._idle_seconds = self._longest_pause = self._least_limit = 0.0
        self._first_step = self._step = 0

    def hear(self, event: RankEvent) -> None:
        if event.rank == LAUNCHER:
            return
        if event.worked and self._in_passes:
            self._longest_pause = max(self._longest_pause, self._idle_seconds)
        if event.pass_seconds:
            self._least_limit = _TIMES_PLANNED_PASS * event.pass_seconds
        if event.step:
            self._first_step, self._step = self._first_step or event.step, event.step
        rank = self._ranks.setdefault(event.rank, _Rank())
        rank.silent_seconds = 0
        rank.activity = event.activity or rank.activity
        if event.worked or event.excused:
            self._idle_seconds = 0

    @property
    def _in_passes(self) -> bool:
        return bool(self._ranks) and all(rank.activity in _PASSES for rank in self._ranks.values())

    @property
    def _is_measured(self) -> bool:
        patient = self._patient_until_step is None or self._step < self._patient_until_step
        return not patient and self._in_passes and self._step - self._first_step >= _MEASURED_STEPS

    @property
    def _stall_ceiling(self) -> float:
        return max(self.recovery.stall_timeout_seconds, self._least_limit)

    @property
    def _stall_seconds(self) -> float:
        ceiling = self._stall_ceiling
        measured = max(_TIMES_LONGEST_PAUSE * self._longest_pause, _LEAST_STALL_SECONDS)
        return min(measured, ceiling) if self._is_measured else ceiling

    @property
    def frozen_seconds(self) -> float:
        """The time for which a rank may give no sign of life."""
        ceiling = self.recovery.stall_timeout_seconds
        return min(_FROZEN_SECONDS, ceiling) if self._is_measured else ceiling

    def hear_answer(self, number: int) -> None:
        """Note that a rank is not frozen, though Python's lock may hold up its heartbeats."""
        if rank := self._ranks.get(number):
            rank.silent_seconds = 0

    @property
    def has_paused(self) -> bool:
        """Whether work has paused, or a rank been silent, for long enough to look into it."""
        silent = max((rank.silent_seconds for rank in self._ranks.values()), default=0)
        return self._idle_seconds >= self._stall_seconds / 4 or silent >= self.frozen_seconds / 4

    def forget(self, rank: int) -> None:
        self._ranks.pop(rank, None)

    def pass_time(self, seconds: float) -> None:
        self._idle_seconds += seconds
        for rank in self._ranks.values():
            rank.silent_seconds += seconds

    def stall(self) -> Stall | None:
        """Return the stall that ends the round, if there is one."""
        if self._idle_seconds < self.frozen_seconds:
            return None
        if frozen := self.frozen(self.frozen_seconds):
            return frozen
        activities = [rank.activity for rank in self._ranks.values()] or [Activity.STARTING]
        slow = [activity for activity in activities if activity not in _PASSES]
        limit, why, early = self._stall_seconds, "recovery.stallTimeoutSeconds", None
        if slow:
            limit = max(self.recovery.startup_timeout_seconds, self._least_limit)
            why = "recovery.startupTimeoutSeconds"
        elif limit < self._stall_ceiling:
            why, early = f"no pause had been above {self._longest_pause:.1f} s", self._step
        if self._idle_seconds < limit:
            return None
        if limit == self._least_limit:
            why = f"{_TIMES_PLANNED_PASS} times the planned time of a pass"
        message = f"No work was done for {limit:.0f} s while {(slow or activities)[0]} ({why})."
        # A rank's last heartbeat may have come just after the last work.
        return self.frozen(limit / 2) or Stall(message, self._idle_seconds, False, early)

    def frozen(self, seconds: float) -> Stall | None:
        """Return the stall of a rank that has given no sign of life for `seconds`, if any."""
        for number, rank in self._ranks.items():
            if rank.silent_seconds >= max(seconds, _SILENT_SECONDS):
                silent = rank.silent_seconds
                message = f"Rank {number} froze while {rank.activity}: silent for {silent:.0f} s."
                early = self.frozen_seconds < self.recovery.stall_timeout_seconds
                return Stall(message, silent, True, self._step if early else None)
        return None


class ScriptWatchdog(Watchdog):
    """A watchdog that, once a script runs, times only the ranks that report, until they save.

    Nothing tells a script's rare pauses from its steps, so each gets the whole timeout.
    """

    _has_begun = False

    def hear(self, event: RankEvent) -> None:
        self._has_begun |= event.activity is not None
        if event.activity in (Activity.RUNNING, Activity.SAVING):
            self.forget(event.rank)
        elif event.activity or event.rank in self._ranks:
            super().hear(event)

    @property
    def _is_measured(self) -> bool:
        return False

    @property
    def has_paused(self) -> bool:
        """Never true, since a script's process can't be asked where it is."""
        return False

    def stall(self) -> Stall | None:
        return super().stall() if self._ranks or not self._has_begun else None
