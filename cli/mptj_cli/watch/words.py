"""Wording that both forms of `mptj watch` share. Text from status leaves here made printable."""

import shlex
from datetime import UTC, datetime

from mptj_api.protocol.bounds import tidy_message
from mptj_api.status import EndedRound, JobProgress, Phase
from mptj_api.status.public import LastCheckpoint
from mptj_cli.watch.state import Watched

DELETED = "The job was deleted."


def duration(seconds: float) -> str:
    """Format a duration in its two largest units, such as `3h 05m`."""
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def age(saved: LastCheckpoint | None) -> str:
    if saved is None:
        return "none yet"
    return f"step {saved.step:,}, {duration((datetime.now(UTC) - saved.time).total_seconds())} ago"


def amount(value: float) -> str:
    """Format a number in three or four digits, such as `2.413` or `41.2k`."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= 0.9995 * size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.4g}"


def loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def step_of_all(progress: JobProgress, form: str = "") -> str:
    """Format the step and the total number of steps, which a script need not report."""
    total = f"/{progress.total_steps:{form}}" if progress.total_steps else ""
    return f"step {progress.step:{form}}{total}"


def has_loss(progress: JobProgress) -> bool:
    return progress.step > 0 and not (progress.of_script and progress.loss is None)


def learning(progress: JobProgress) -> dict[str, str]:
    """Return the learning rate, gradient norm and epoch by label, as far as status has them."""
    figures = (
        ("lr", progress.learning_rate, ".2e"),
        ("grad norm", progress.grad_norm, ".3g"),
        ("epoch", progress.epoch, ".2f"),
    )
    return {label: format(value, form) for label, value, form in figures if value is not None}


def evaluation(progress: JobProgress) -> str:
    """Describe the latest evaluation with its step, or return "" if there is none."""
    if progress.eval_step is None:  # As in a status that the first release stored.
        return "" if progress.eval_loss is None else f"last eval loss {loss(progress.eval_loss)}"
    text = f"eval loss {loss(progress.eval_loss)} at step {progress.eval_step}"
    if progress.best_step is not None:
        is_best = progress.best_step == progress.eval_step
        text += ", the best" if is_best else f", best at step {progress.best_step}"
    losses = (progress.eval_losses or {}).items()
    named = ", ".join(f"{tidy_message(name)} {loss(value)}" for name, value in losses)
    return f"{text} ({named})" if named else text


def loss_scale(value: float) -> str:
    return f"{value:,.0f}" if 1 <= value < 1e9 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _workers(job: Watched) -> str:
    in_round, desired = job.status.workers, counted(job.desired_workers, "worker")
    if not in_round:  # Status does not count the pods that are kept between rounds.
        return f"asks for {desired}"
    if in_round > job.desired_workers:
        return f"{counted(in_round, 'worker')}, scaling to {job.desired_workers:,}"
    return desired if in_round == job.desired_workers else f"{in_round} of {desired}"


def placement(job: Watched) -> list[str]:
    """Return the round, workers, pool, precision and layout, as far as they are known."""
    status = job.status
    facts = (
        status.round and f"round {status.round}",
        not status.phase.finished and _workers(job),
        status.pool and f"pool {tidy_message(status.pool)}",
        status.precision,
        status.layout and status.layout.describe(),
    )
    return [fact for fact in facts if fact]


def reasons(job: Watched) -> list[str]:
    """Return lines that say why the job waits or ended, and what is wrong while it runs."""
    if not (job.status.conditions or job.status.round):
        return ["The operator has not seen this job yet. If that lasts, check that it runs."]
    current = job.status.current
    found = [": ".join(filter(None, (why.reason, why.message))) for why in job.explanations]
    if current:
        found += [f"Warning: {warning}" for warning in current.warnings]
    return list(map(tidy_message, found))


def command_line(command: str, name: str, namespace: str, context: str | None) -> str:
    """Return the `mptj` command line for this same job."""
    chosen = ["--context", context] if context else []
    return shlex.join(["mptj", command, name, "-n", namespace, *chosen])


def retry_hint(job: Watched) -> list[str]:
    if job.status.phase is not Phase.FAILED or job.deleted:
        return []
    command = command_line("retry", job.name, job.namespace, job.context)
    return [tidy_message(f"Once the cause is mended: {command}")]


def split_layout(ended: EndedRound) -> str:
    """Name a round's layout, or return "" if the round had data parallelism alone."""
    return ended.layout.describe() if ended.layout and not ended.layout.is_plain else ""


def log(ended: EndedRound) -> str:
    return tidy_message(f"log of round {ended.round}: {ended.log}")


def aftermath(ended: EndedRound) -> str:
    """Say where a round's trouble was, and what was done about it."""
    place = " on ".join(filter(None, (ended.worker, ended.node)))
    trouble = ": ".join(filter(None, (place, ended.message)))
    return tidy_message(" - ".join(filter(None, (trouble, ended.response))))
