"""Where logged steps go: to the history, from the lead, and to the agent, from every rank."""

from collections.abc import Callable, Mapping

from mptj_api.protocol.figures import Widths
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.output.checkpoints.checkpointer import Candidate
from mptj_trainer.output.fence import Fence
from mptj_trainer.output.sinks.history import History
from mptj_trainer.output.sinks.history_files import CutLines, Joined
from mptj_trainer.ranks.world import World


class Journal:
    def __init__(self, world: World, fence: Fence, step: int, resumed: Candidate | None) -> None:
        """Open the history, and rewind it to `step` of the save that was `resumed`."""
        self._world = world
        self._history: History | None = None
        self._pending: Callable[[], None] | None = None

        def open_history() -> Joined:
            cut = CutLines.since(resumed.fence if resumed else 0, fence.guarded, fence.mark.number)
            carried = resumed.manifest.history if resumed and resumed.manifest else None
            self._history = History(fence.guarded, step, carried or "", cut)
            return self._history.found

        self.found = world.from_lead(Joined, open_history)
        """What the history held as the round began."""

    def lacks_step_of(self, resumed: RunState) -> bool:
        """Return whether the round that saved this state ended before it had logged the step."""
        logged = resumed.progress is not None and resumed.progress.step == resumed.step
        return logged and self.found.last_step < resumed.step

    def begin_logging(
        self, state: RunState, *, evaluated: bool, named_losses: Mapping[str, float | None] | None
    ) -> None:
        """Begin to confirm a step with all ranks. `finish_logging` then logs the step."""
        self.finish_logging()
        progress, wait_for_ranks = state.progress, self._world.begin_confirming()
        assert progress is not None

        def log() -> None:
            wait_for_ranks()
            if self._history:
                self._history.add(
                    progress,
                    evaluated=evaluated,
                    layout=state.layout or Widths(data=state.world_size, context=1, expert=1),
                    precision=state.numerics.mode,
                    named_losses=named_losses,
                )
            self._world.channel.send(progress=progress)

        self._pending = log

    def finish_logging(self) -> None:
        """Log the pending step, if any. A later step's snapshot or checkpoint needs its line."""
        log, self._pending = self._pending, None
        if log:
            log()

    def undurable(self) -> str:
        return self._history.undurable() if self._history else ""

    def flush(self) -> None:
        if self._history:
            self._history.flush()

    def close(self) -> None:
        if self._history:
            self._history.close()
