"""Running a workload as `mptj run` does: the real agent, torchrun and ranks."""

import asyncio
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.hollow_model import random_in_place_of_hollow
from benchmarks.workload import Workload
from mptj_api.protocol.down import Optimisation
from mptj_api.protocol.figures import Skips
from mptj_api.protocol.up import Report
from mptj_api.spec import JobSpec
from mptj_cli.run.local_job import LocalJob
from mptj_trainer.agent.processes import torchrun
from mptj_trainer.ranks.channel import RankEvent
from tests.trainer import plants

Gauge = Callable[[Path], Callable[[], None]]


@dataclass(frozen=True)
class Measured:
    spec: JobSpec
    report: Report
    step_ends: list[float]
    """When the agent heard of each step's loss, for which the rank had waited on its device."""
    readings: dict[str, list[float]]
    """Those of the gauges in the lead rank, by name."""
    steps_redone: int
    steps_before_fault: int
    """How many of `step_ends` came before the last planted fault."""


class _Watch:
    """Hears a job until its last wanted step, or a fault beyond those that were planted."""

    def __init__(self, steps: int, faults: int) -> None:
        self.step_ends: list[float] = []
        self.fault: str | None = None
        self.over = asyncio.Event()
        self.reached_end = False
        self.steps_before_fault = self._resumed_step = 0
        self._steps, self._faults_left = steps, faults

    def hear(self, event: RankEvent) -> None:
        if event.setup:  # A round may log the step that it resumes from, without taking it.
            self._resumed_step = event.setup.resumed_from_step
        if event.progress and event.progress.step > self._resumed_step and not self.over.is_set():
            self.step_ends.append(time.perf_counter())
            if event.progress.step == self._steps:
                self.reached_end = True
                self.over.set()

    def say(self, line: str) -> None:
        self._faults_left -= 1
        self.steps_before_fault = len(self.step_ends)
        if self._faults_left < 0:
            self.fault = line
            self.over.set()


def require_tuned(job: LocalJob, *wanted: Optimisation) -> None:
    """A job gets by without an optimisation that fails. A test or a measurement of it must not."""
    if dropped := job.status.recovery.remedies.without:
        raise RuntimeError(f"the job fell back from {', '.join(dropped)}")
    setup = job.report.setup
    if unused := [name for name in wanted if setup and name not in setup.optimisations]:
        raise RuntimeError(f"the job ran without {', '.join(unused)}")


def train(
    workload: Workload, *gauges: Gauge, timeout_seconds: float = 600, faults: int = 0
) -> Measured:
    """The job is a step longer and is cut short, which spares its last checkpoint and export."""
    with tempfile.TemporaryDirectory(prefix="mptj-benchmark-") as scratch:
        folder = Path(scratch)
        spec = replace(workload, steps=workload.steps + 1).job_spec(folder)
        watch = _Watch(workload.steps, faults)
        planted = [gauge(folder) for gauge in gauges]
        planted += [random_in_place_of_hollow()] * workload.is_hollow
        with mock.patch.object(torchrun, "launch", partial(plants.launch, planted)):
            job = asyncio.run(_run(spec, workload, watch, timeout_seconds))
        readings = defaultdict(list)
        for name, value in plants.recorded(folder, of_rank=0):
            readings[name].append(value)
    redone = job.status.totals.steps_redone
    return Measured(
        spec, job.report, watch.step_ends, dict(readings), redone, watch.steps_before_fault
    )


async def _run(
    spec: JobSpec, workload: Workload, watch: _Watch, timeout_seconds: float
) -> LocalJob:
    job = LocalJob("benchmark", "default", spec, workload.device, watch)
    running, over = asyncio.create_task(job.run()), asyncio.create_task(watch.over.wait())
    done, _ = await asyncio.wait(
        (running, over), timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED
    )
    job.stop()
    job.stop()  # The second time, without a checkpoint.
    ending = (await running).cause.ending
    if not done:
        raise TimeoutError(f"not done in {timeout_seconds:.0f} s")
    if not watch.reached_end:
        raise RuntimeError(watch.fault or f"{ending.reason}: {ending.message}")
    require_tuned(job, *([Optimisation.COMPILE] if workload.device == "cuda" else []))
    if job.report.progress.skips != Skips():
        raise RuntimeError(f"steps were skipped: {job.report.progress.skips}")
    return job
