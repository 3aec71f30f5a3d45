"""`mptj watch` for logs and pipes: a plain line for each change."""

from collections.abc import Iterator

from mptj_api.protocol.bounds import tidy_message
from mptj_api.status import EndedRound, JobProgress
from mptj_api.status.public import LastCheckpoint
from mptj_cli.watch import words
from mptj_cli.watch.state import Watched


def news(before: Watched | None, job: Watched) -> list[str]:
    """Return the lines that are true of `job` and were not true `before`."""
    told = set(_facts(before)) if before else set()
    lines = [fact for fact in _facts(job) if fact not in told]
    if (last := job.status.last_checkpoint) and _was_only_found(last, before, job):
        lines = [f"found the {line}" if line == _checkpoint(last) else line for line in lines]
    if before and before.outage and not job.outage:
        lines.insert(0, "The API server answers again.")
    return lines


def _facts(job: Watched) -> Iterator[str]:
    status = job.status
    heading = ", ".join((f"{job.namespace}/{job.name}: {status.phase}", *words.placement(job)))
    state = [heading, *(f"  {line}" for line in words.reasons(job) + words.retry_hint(job))]
    rounds = [line for ended in status.rounds for line in _round(ended)]
    # Once a round, since saving and evaluating come again and again.
    work = [tidy_message(f"round {status.round} is {each}") for each in job.activities]
    if status.progress and status.progress.step:
        work.append(_step(status.progress))
    if status.progress and (evaluation := words.evaluation(status.progress)):
        work.append(evaluation)
    if status.last_checkpoint:
        work.append(_checkpoint(status.last_checkpoint))
    if status.last_snapshot and not status.phase.finished:
        work.append(f"snapshot at step {status.last_snapshot.step}")
    yield from (*work, *rounds, *state) if status.phase.finished else (*rounds, *state, *work)
    if job.outage:
        yield job.outage
    if job.deleted:
        yield words.DELETED


def _checkpoint(last: LastCheckpoint) -> str:
    return f"checkpoint at step {last.step}"


def _was_only_found(last: LastCheckpoint, before: Watched | None, job: Watched) -> bool:
    """Whether an earlier job saved the checkpoint, or a round has gone back to it."""
    known = before.status.last_checkpoint if before else None
    return any(last.time < time for time in (job.status.start_time, known and known.time) if time)


def _was_skipped(progress: JobProgress) -> bool:
    """Whether mptj's trainer computed the step, and its loss or gradient norm was not finite."""
    was_computed = progress.learning_rate is not None and bool(progress.tokens_per_second)
    return was_computed and None in (progress.loss, progress.grad_norm)


def _step(progress: JobProgress) -> str:
    parts = [words.step_of_all(progress)]
    if _was_skipped(progress):
        parts.append("skipped")
    if words.has_loss(progress):
        parts.append(f"loss {words.loss(progress.loss)}")
    parts += map(" ".join, words.learning(progress).items())
    if progress.tokens_per_second is not None:
        parts.append(f"{progress.tokens_per_second:,.0f} tokens/s")
    if progress.loss_scale not in (None, 1):
        parts.append(f"loss scale {words.loss_scale(progress.loss_scale or 1)}")
    if progress.eta_seconds:
        parts.append(f"ETA {words.duration(progress.eta_seconds)}")
    return "  ".join(parts)


def _round(ended: EndedRound) -> Iterator[str]:
    lost = f", {words.counted(ended.steps_lost, 'step')} lost" if ended.steps_lost else ""
    layout = f" ({split})" if (split := words.split_layout(ended)) else ""
    line = f"round {ended.round}{layout} ended: {tidy_message(ended.reason)}{lost}."
    yield f"{line} {words.aftermath(ended)}".rstrip()
    if ended.log:
        yield f"  {words.log(ended)}"
