"""`mptj watch` for logs and pipes: a plain line for each change."""

from collections.abc import Iterator

from mptj_api.protocol import tidy_message
from mptj_api.status import EndedRound, JobProgress
from mptj_cli.watch import words as words
from mptj_cli.watch.state import Watched


def news(before: Watched | None, job: Watched) -> list[str]:
    """What is true of `job` and was not `before`."""
    told = set(_facts(before)) if before else set()
    lines = [fact for fact in _facts(job) if fact not in told]
    if before and before.outage and not job.outage:
        lines.insert(0, "The API server answers again.")
    return lines


def _facts(job: Watched) -> Iterator[str]:
    status = job.status
    heading = ", ".join((f"{job.namespace}/{job.name}: {status.phase}", *words.placement(job)))
    state = [heading, *(f"  {reason}" for reason in words.reasons(job))]
    rounds = [_round(ended) for ended in status.rounds]
    work = [_step(status.progress)] if status.progress and status.progress.step else []
    if status.last_checkpoint:
        work.append(f"checkpoint at step {status.last_checkpoint.step}")
    yield from (*work, *rounds, *state) if status.phase.finished else (*rounds, *state, *work)
    if job.outage:
        yield job.outage
    if job.deleted:
        yield words.DELETED


def _step(progress: JobProgress) -> str:
    parts = [f"step {progress.step}/{progress.total_steps}", f"loss {words.loss(progress.loss)}"]
    if progress.eval_loss is not None:
        parts.append(f"eval loss {words.loss(progress.eval_loss)}")
    if progress.tokens_per_second is not None:
        parts.append(f"{progress.tokens_per_second:,.0f} tokens/s")
    if progress.loss_scale not in (None, 1):
        parts.append(f"loss scale {words.loss_scale(progress.loss_scale or 1)}")
    if progress.eta_seconds:
        parts.append(f"ETA {words.duration(progress.eta_seconds)}")
    return "  ".join(parts)


def _round(ended: EndedRound) -> str:
    lost = f", {words.counted(ended.steps_lost, 'step')} lost" if ended.steps_lost else ""
    line = f"round {ended.round} ended: {tidy_message(ended.reason)}{lost}."
    return f"{line} {words.aftermath(ended)}".rstrip()
