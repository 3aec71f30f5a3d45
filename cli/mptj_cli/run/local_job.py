"""`mptj run`: the operator's part, played for one worker on this machine."""

import asyncio
import socket
import time
import uuid
from contextlib import suppress
from typing import Literal, Protocol

from mptj_api import recovery
from mptj_api.metrics import JobSample
from mptj_api.protocol import Assignment, Report, Roster
from mptj_api.reasons import Reason
from mptj_api.recovery import Decision, Outcome
from mptj_api.spec import JobSpec
from mptj_api.status import JobStatus, Phase
from mptj_trainer.agent.worker import Worker
from mptj_trainer.ranks.channel import RankEvent

LOOPBACK = "127.0.0.1"
Device = Literal["cpu", "cuda"]


class Audience(Protocol):
    def hear(self, event: RankEvent) -> None: ...

    def say(self, line: str) -> None: ...


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


class LocalJob:
    """The same agent, trainer and recovery policy as on a cluster. `gpusPerWorker` is the ranks."""

    def __init__(
        self, name: str, namespace: str, spec: JobSpec, device: Device, audience: Audience
    ) -> None:
        self.status = JobStatus(pool="local", precision=spec.precision.mode)
        self._name, self._namespace, self._spec, self._device = name, namespace, spec, device
        self._audience = audience
        assignment = Assignment(
            name=name,
            namespace=namespace,
            uid=uuid.uuid4().hex,
            device=device,
            spec=Assignment.spec_for_workers(spec),
        )
        self._worker = Worker(assignment, self._hear)
        self._stopping = asyncio.Event()
        self._began = time.monotonic()

    @property
    def report(self) -> Report:
        return self._worker.report

    def stop(self) -> None:
        """Checkpoint and end. Asked a second time, end at once."""
        if self._stopping.is_set():
            self._worker.abort()
        self._stopping.set()
        self._worker.stop()

    async def run(self) -> Decision:
        """The last round's decision. Its verdict is `retry` if the job was stopped."""
        while True:
            decision = await self._play_round()
            if decision.verdict != "retry":
                phase = Phase.SUCCEEDED if decision.verdict == "succeed" else Phase.FAILED
                self.status = self.status.but(phase=phase)
                return decision
            if not self._stopping.is_set():
                ending = decision.cause.ending
                self._audience.say(f"{ending.reason}: {ending.message} {decision.response}")
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), decision.delay_seconds)
            if self._stopping.is_set():
                return decision

    def sample(self) -> JobSample:
        running = self._worker.busy
        return JobSample(
            namespace=self._namespace,
            name=self._name,
            status=self.status,
            desired_workers=1,
            gpus=self._spec.gpus_per_worker if running and self._device == "cuda" else 0,
            reports={self._name: self.report} if running else {},
            last_report_time=time.time(),
            goodput=min(self.status.clocks.kept_seconds / (time.monotonic() - self._began), 1),
        )

    async def _play_round(self) -> Decision:
        number = self.status.round + 1
        self.status = self.status.but(round=number, workers=1)
        roster = Roster(
            round=number,
            size=1,
            rank=0,
            lead_address=LOOPBACK,
            lead_port=_free_port(),
            remedies=self.status.recovery.remedies,
        )
        await self._worker.follow(roster)
        await self._worker.wait()
        report = self.report
        assert report.ending is not None
        decision = recovery.decide(
            self._spec,
            self.status.recovery,
            [Outcome(report.ending)],
            checkpoint_step=report.checkpoint.step if report.checkpoint else 0,
            setup=report.setup,
            on_gpus=self._device == "cuda",
        )
        self.status = self.status.but(
            phase=Phase.RECOVERING,
            workers=0,
            recovery=decision.ledger,
            totals=self.status.totals.with_round(report.ending.reason),
        )
        return decision

    def _hear(self, event: RankEvent) -> None:
        status = self.status
        if event.setup:
            status = status.but(phase=Phase.RUNNING, precision=event.setup.precision)
        if event.progress:
            status = status.with_progress(event.progress)
        if event.checkpoint:
            status = status.with_checkpoint(event.checkpoint)
        self.status = status
        self._audience.hear(event)


def exit_code(decision: Decision) -> int:
    """For a job that ran to an end of its own."""
    if decision.verdict == "succeed":
        return 0
    return 2 if decision.cause.ending.reason is Reason.BAD_INPUT else 1
