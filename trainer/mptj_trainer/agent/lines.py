"""A round's news as plain lines, for a pod's log and for `mptj run` off a terminal."""

from collections.abc import Iterator
from datetime import timedelta

from mptj_api.protocol import Activity, Progress, Setup
from mptj_api.status import JobProgress
from mptj_trainer.ranks.channel import RankEvent

_ANNOUNCED = (Activity.TOKENIZING, Activity.LOADING, Activity.COMPILING, Activity.EXPORTING)


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def describe_setup(setup: Setup) -> str:
    start, blocks = setup.resumed_from_step, setup.recomputed_blocks
    text = (
        f"{f'Resuming after step {start}' if start else 'Starting'}: {setup.total_steps} steps in "
        f"{setup.precision}, micro-batch {setup.micro_batch_size}, activation checkpointing "
        f"{setup.activation_checkpointing}"
    )
    if blocks:
        text += f" in {blocks} block{'s' * (blocks > 1)}"
    if setup.all_reduce_bytes_per_second:
        text += f", all-reduce at {setup.all_reduce_bytes_per_second / 1e9:,.2f} GB/s"
    return f"{text}; with {', '.join(setup.optimisations)}" if setup.optimisations else text


def figures(progress: Progress) -> str:
    parts = [f"loss {_number(progress.loss)}"]
    if progress.eval_loss is not None:
        parts.append(f"eval {progress.eval_loss:.4f}")
    parts.append(f"{progress.tokens_per_second:,.0f} tokens/s")
    if progress.mfu is not None:
        parts.append(f"MFU {progress.mfu:.1%}")
    if progress.loss_scale != 1:
        parts.append(f"loss scale {progress.loss_scale:g}")
    if skipped := sum(count for _, count in progress.skips):
        parts.append(f"{skipped} skipped")
    return "  ".join(parts)


class Narrator:
    """Says each thing once, though ranks may report it again."""

    def __init__(self) -> None:
        self._last_progress: Progress | None = None
        self._last_checkpoint = 0

    def milestones(self, event: RankEvent) -> Iterator[str]:
        if event.setup:
            yield describe_setup(event.setup)
        if event.note:
            yield event.note
        if event.warning:
            yield f"Warning: {event.warning}"

    def everything(self, event: RankEvent) -> Iterator[str]:
        yield from self.milestones(event)
        if event.activity in _ANNOUNCED:
            yield f"{event.activity.capitalize()}"
        if (progress := event.progress) and progress != self._last_progress:
            self._last_progress = progress
            left = timedelta(seconds=JobProgress.of(progress).eta_seconds or 0)
            yield f"step {progress.step}/{progress.total_steps}  {figures(progress)}  {left} left"
        if event.checkpoint and event.checkpoint.step != self._last_checkpoint:
            self._last_checkpoint = event.checkpoint.step
            yield f"Checkpoint at step {event.checkpoint.step}"
