"""Statuses to plant."""

from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from mptj_api.status import Condition, EndedRound, JobProgress, JobStatus, Phase
from mptj_api.status.public import LastCheckpoint

START = datetime(2026, 1, 1, tzinfo=UTC)


def condition(
    kind: str, status: Literal["True", "False"], reason: str, message: str = ""
) -> Condition:
    return Condition(
        type=kind, status=status, reason=reason, message=message, last_transition_time=START
    )


def ended(number: int, reason: str, **fields: Any) -> EndedRound:
    return EndedRound(
        round=number,
        workers=4,
        pool="h100",
        start_time=START,
        end_time=START + timedelta(minutes=65),
        reason=reason,
        **fields,
    )


def pending(reason: str, message: str) -> JobStatus:
    return JobStatus(conditions=[condition("Running", "False", reason, message)])


def running(step: int, **progress: Any) -> JobStatus:
    usual = JobProgress(
        step=step,
        total_steps=1000,
        loss=2 + 100 / (step + 15),
        tokens_per_second=41_200,
        loss_scale=32768,
        eta_seconds=3 * (1000 - step),
    )
    return JobStatus(
        phase=Phase.RUNNING,
        conditions=[condition("Running", "True", "Training")],
        workers=2,
        pool="h100",
        precision="fp16",
        round=1,
        progress=usual.but(**progress),
        last_checkpoint=LastCheckpoint(step=step // 100 * 100, time=START) if step >= 100 else None,
    )


def finished(phase: Phase, reason: str, message: str = "") -> JobStatus:
    conditions = [condition("Running", "False", phase), condition(phase, "True", reason, message)]
    return running(1000).but(phase=phase, workers=0, conditions=conditions)
