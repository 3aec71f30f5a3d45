"""When a round's checkpoints are due. The lead's word counts, as an edit reaches workers apart."""

import time

from mptj_api.protocol.down import Settings
from mptj_api.spec import OutputSpec
from mptj_api.spec.job import DEFAULT_CHECKPOINT_SECONDS
from mptj_trainer.output.checkpoints.checkpointer import Checkpointer
from mptj_trainer.ranks.world import World


class SaveSchedule:
    def __init__(self, world: World, checkpointer: Checkpointer, output: OutputSpec) -> None:
        self.is_owed = False
        """A save was put off, as the one before it waits for storage."""
        self.unsaved_from = 0
        """As all ranks have agreed: the step after the last committed checkpoint."""
        self.every_steps = 0
        """As all ranks have agreed. 0 if checkpoints go by time."""
        self._world, self._checkpointer, self._output = world, checkpointer, output
        # Or a job with frequent faults, and a snapshot for each, would never take a checkpoint.
        self._saved_at = self._saved_before_at = time.monotonic() - checkpointer.unsaved_seconds

    @property
    def committed_at(self) -> float:
        """When the last checkpoint that is not still under way was begun."""
        return self._saved_before_at if self._checkpointer.busy else self._saved_at

    def proposal(self) -> tuple[bool, int, int]:
        """For all ranks to add up: whether a save is overdue, `unsaved_from` and `every_steps`."""
        if not self._world.is_lead:
            return False, 0, 0
        saved, every_steps = self._checkpointer.last, self._settings.checkpoint_every_steps
        return self._is_overdue(), saved.step + 1 if saved else 0, every_steps or 0

    def missed_by(self, step: int) -> int:
        """How many checkpoints fell due since the last, as a round begins. All ranks call this."""
        if every := self._settings.checkpoint_every_steps:
            missed = step // every - self._checkpointer.last_step // every
        else:
            missed = int(self._checkpointer.unsaved_seconds // self._interval_seconds)
        return self._world.add_up([missed * self._world.is_lead])[0]

    def restart_clock(self) -> None:
        self._saved_before_at, self._saved_at = self.committed_at, time.monotonic()

    @property
    def _settings(self) -> Settings | OutputSpec:
        return self._world.channel.settings or self._output

    @property
    def _interval_seconds(self) -> int:
        return self._settings.checkpoint_every_seconds or DEFAULT_CHECKPOINT_SECONDS

    def _is_overdue(self) -> bool:
        if self.is_owed:
            return not self._checkpointer.busy
        by_time = not self._settings.checkpoint_every_steps
        return by_time and time.monotonic() - self._saved_at >= self._interval_seconds
