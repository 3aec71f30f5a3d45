"""A worker's life: rosters come in, rounds are run, and the report is kept current."""

import asyncio
import sys
import time
import traceback
from collections.abc import Callable

from mptj_api.protocol import Activity, Assignment, Ending, Progress, Report, Roster
from mptj_api.reasons import Reason
from mptj_trainer.agent.supervisor import Supervisor
from mptj_trainer.ranks.channel import RankEvent, without_secrets

Listener = Callable[[RankEvent], None]


class Worker:
    """Used by the pod's agent and by `mptj run`."""

    def __init__(self, assignment: Assignment, listener: Listener) -> None:
        """The listener hears the worker's first rank, after the report has taken in its news."""
        self.report = Report()
        self._assignment, self._listener = assignment, listener
        self._ranks = assignment.job_spec().gpus_per_worker
        self._supervisor: Supervisor | None = None
        self._task: asyncio.Task[None] | None = None
        self._progress: dict[int, Progress] = {}
        self._began = 0.0

    @property
    def busy(self) -> bool:
        return self._task is not None and not self._task.done()

    @property
    def training(self) -> bool:
        return self.busy and self.report.step is not None

    @property
    def broken(self) -> bool:
        """Old ranks would not die, so no further round can run here."""
        return self._supervisor is not None and self._supervisor.left_ranks_behind

    async def follow(self, roster: Roster) -> None:
        """Do as a roster says. Following the same one again changes nothing."""
        if roster.round > self.report.round:
            self.abort()
            await self.wait()
            if not self.broken:
                self._begin(roster)
        elif roster.round == self.report.round and roster.abort:
            self.abort()
        elif roster.round == self.report.round and roster.stop:
            self.stop()

    def stop(self) -> None:
        if self._supervisor:
            self._supervisor.stop()

    def abort(self) -> None:
        if self._supervisor:
            self._supervisor.abort()

    async def wait(self) -> None:
        """Until the round, if there is one, is over."""
        if self._task:
            await asyncio.shield(self._task)

    def _begin(self, roster: Roster) -> None:
        self.report = Report(round=roster.round, checkpoint=self.report.checkpoint)
        self._progress, self._began, self._supervisor = {}, time.monotonic(), None
        if roster.stop or roster.abort or roster.exit:
            reason = Reason.STOPPED if roster.stop else Reason.ABORTED
            self._end(Ending(round=roster.round, reason=reason, time=time.time(), echo=True))
            return
        self.report = self.report.but(activity=Activity.STARTING)
        self._supervisor = Supervisor(self._assignment, roster, self._hear)
        self._task = asyncio.create_task(self._run(self._supervisor))

    async def _run(self, supervisor: Supervisor) -> None:
        try:
            ending = await supervisor.run()
        except Exception as error:  # With no ending, the operator would wait for ever.
            print(without_secrets(traceback.format_exc()), file=sys.stderr, flush=True)
            message = f"The agent could not run the round: {type(error).__name__}: {error}"
            ending = Ending(
                round=supervisor.roster.round,
                reason=Reason.CRASHED,
                message=without_secrets(message),
                time=time.time(),
            )
        self._end(ending)

    def _end(self, ending: Ending) -> None:
        self.report = self.report.but(ending=ending, activity=Activity.IDLE)

    def _hear(self, event: RankEvent) -> None:
        if event.progress:
            self._progress[event.rank] = event.progress
        if event.rank < 0 or event.rank % self._ranks:
            return
        report, progress = self.report, event.progress
        if event.step and report.step is None:
            report = report.but(startup_seconds=time.monotonic() - self._began)
        report = report.but(
            activity=event.activity or report.activity,
            setup=event.setup or report.setup,
            step=report.step if event.step is None else event.step,
            progress=self._with_slowest_and_fullest(progress) if progress else report.progress,
            checkpoint=event.checkpoint or report.checkpoint,
            warning=event.warning or report.warning,
        )
        if report != self.report:  # A new object tells the pod's agent that there is news to serve.
            self.report = report
        self._listener(event)

    def _with_slowest_and_fullest(self, progress: Progress) -> Progress:
        ranks = self._progress.values()
        seconds = (rank.compute_seconds for rank in ranks if rank.compute_seconds is not None)
        peaks = (r.gpu_memory_peak_bytes for r in ranks if r.gpu_memory_peak_bytes is not None)
        return progress.but(
            compute_seconds=max(seconds, default=None),
            gpu_memory_peak_bytes=max(peaks, default=None),
        )
