"""Wording that both forms of `mptj watch` share. Text from status leaves here made printable."""

from mptj_api.protocol import tidy_message
from mptj_api.status import EndedRound
from mptj_cli.watch.state import Watched

DELETED = "The job was deleted."


def duration(seconds: float) -> str:
    """The two largest units, such as `3h 05m`."""
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def amount(value: float) -> str:
    """Three or four digits, such as `2.413` or `41.2k`."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= 0.9995 * size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.4g}"


def loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def loss_scale(value: float) -> str:
    return f"{value:,.0f}" if 1 <= value < 1e9 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def placement(job: Watched) -> list[str]:
    """The round, workers, pool and precision, as far as they are known."""
    status = job.status
    workers = counted(job.desired_workers, "worker")
    if status.workers != job.desired_workers:
        workers = f"{status.workers} of {workers}"
    facts = (
        status.round and f"round {status.round}",
        not status.phase.finished and workers,
        status.pool and f"pool {tidy_message(status.pool)}",
        status.precision,
    )
    return [fact for fact in facts if fact]


def reasons(job: Watched) -> list[str]:
    """Why the job waits or ended, and what is wrong while it runs."""
    if not (job.status.conditions or job.status.round):
        return ["The operator has not seen this job yet. If that lasts, check that it runs."]
    current = job.status.current
    found = [": ".join(filter(None, (why.reason, why.message))) for why in job.explanations]
    if current:
        found += [f"Warning: {warning}" for warning in current.warnings]
    return list(map(tidy_message, found))


def aftermath(ended: EndedRound) -> str:
    """Where a round's trouble was, and what was done about it."""
    place = " on ".join(filter(None, (ended.worker, ended.node)))
    trouble = ": ".join(filter(None, (place, ended.message)))
    return tidy_message(" - ".join(filter(None, (trouble, ended.response))))
