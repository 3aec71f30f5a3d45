"""Where logged steps go: to the history, from the lead, and to the agent, from every rank."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor

from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.output.fence import Fence
from mptj_trainer.output.sinks.history import UPLOAD_SECONDS, History
from mptj_trainer.ranks.world import World


class Journal:
    def __init__(self, world: World, fence: Fence, resumed_step: int) -> None:
        self._world, self._fence = world, fence
        self._history: History | None = None
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="history")
        self._upload: Future[None] | None = None
        self._uploaded_at = time.monotonic()

        def open_history() -> str:
            fence.check()
            self._history = History(fence.output, resumed_step)
            return json.dumps([self._history.last_step, self._history.eval_loss_found])

        self._last_step_found: int
        self._last_step_found, self._eval_loss_found = json.loads(world.from_lead(open_history))

    def with_last_evaluation(self, resumed: RunState) -> RunState:
        """A step is saved before it is evaluated, so the history may know a later loss."""
        if resumed.progress is None or self._eval_loss_found is None:
            return resumed
        return resumed.but(progress=resumed.progress.but(eval_loss=self._eval_loss_found))

    def lacks_step_of(self, resumed: RunState) -> bool:
        """Whether the round that saved this state ended before it had logged the step."""
        logged = resumed.progress is not None and resumed.progress.step == resumed.step
        return logged and self._last_step_found < resumed.step

    def log(self, state: RunState, *, evaluated: bool) -> None:
        assert state.progress is not None
        if self._history:
            self._history.add(
                state.progress,
                evaluated=evaluated,
                world_size=state.world_size,
                precision=state.numerics.mode,
            )
            if not self._history.appends:
                self._upload_if_due()
        self._world.channel.send(progress=state.progress)

    def flush(self) -> None:
        if self._history:
            self._fence.check()
            self._history.flush()

    def _upload_if_due(self) -> None:
        """A failed upload is ignored: the next checkpoint's flush repeats it, and raises."""
        busy = self._upload is not None and not self._upload.done()
        if not busy and time.monotonic() - self._uploaded_at >= UPLOAD_SECONDS:
            self._uploaded_at = time.monotonic()
            self._upload = self._uploader.submit(self.flush)
