"""A round's news as plain lines, for a pod's log and for `mptj run` off a terminal."""

from collections.abc import Iterator
from datetime import timedelta

from mptj_api.protocol.figures import Progress, Saved, Setup
from mptj_api.protocol.up import Activity
from mptj_api.status import JobProgress
from mptj_trainer.ranks.channel import RankEvent

_ANNOUNCED = (Activity.TOKENIZING, Activity.LOADING, Activity.COMPILING, Activity.EXPORTING)


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def describe_setup(setup: Setup) -> str:
    start, blocks = setup.resumed_from_step, setup.recomputed_blocks
    resuming = f"Resuming after step {start}{', from memory' * setup.from_snapshot}"
    text = (
        f"{resuming if start else 'Starting'}: {setup.total_steps} steps in "
        f"{setup.precision}, micro-batch {setup.micro_batch_size}, activation checkpointing "
        f"{setup.activation_checkpointing}"
    )
    if blocks:
        text += f" in {blocks} block{'s' * (blocks > 1)}"
    if setup.all_reduce_bytes_per_second:
        text += f", all-reduce at {setup.all_reduce_bytes_per_second / 1e9:,.2f} GB/s"
    return f"{text}; with {', '.join(setup.optimisations)}" if setup.optimisations else text


def describe_layout(setup: Setup) -> str:
    """Describe what a round does beyond plain data parallelism, or return an empty string."""
    layout, blocks = setup.layout, setup.offloaded_blocks
    if layout is None or (layout.is_plain and not (setup.tiled_mlps or blocks)):
        return ""
    parts = []
    if layout.context > 1:
        parts.append(f"{layout.context} ranks split each row")
    if layout.expert > 1:
        parts.append(f"{layout.expert} ranks split each block's experts")
    if setup.tiled_mlps:
        parts.append("MLPs are tiled")
    if blocks:
        keep = "1 block keeps its input" if blocks == 1 else f"{blocks} blocks keep their inputs"
        parts.append(f"{keep} in host memory")
    return f"Layout: {layout.describe()} ({'; '.join(parts)})"


def describe_evaluation(progress: Progress) -> str:
    """Describe the evaluation of this very step, or return an empty string."""
    # The first release's done.json has no `evalStep`. It always evaluated the last step.
    unsaid = progress.total_steps if progress.eval_loss is not None else None
    if progress.step != (unsaid if progress.eval_step is None else progress.eval_step):
        return ""
    named = ", ".join(f"{name} {loss:.4f}" for name, loss in (progress.eval_losses or {}).items())
    text = f"eval {_number(progress.eval_loss)}"
    return f"{text} ({named})" if named else text


def _figures_of_script(progress: Progress) -> Iterator[str]:
    if progress.loss is not None:
        yield f"loss {_number(progress.loss)}"
    if progress.tokens_per_second:
        yield f"{progress.tokens_per_second:,.0f} tokens/s"
    if progress.loss_scale != 1:
        yield f"loss scale {progress.loss_scale:g}"


def figures(progress: Progress, *, evaluation: bool = True) -> str:
    if progress.of_script:
        return "  ".join(_figures_of_script(progress))
    evaluated = describe_evaluation(progress) if evaluation else ""
    if progress.loss is None and not progress.step_seconds:  # Step 0, or one that was not logged.
        return evaluated
    parts = [f"loss {_number(progress.loss)}", *filter(None, [evaluated])]
    parts.append(f"lr {progress.learning_rate:.2e}")
    norm = progress.grad_norm
    parts.append("grad norm not finite" if norm is None else f"grad norm {norm:.3g}")
    if progress.epoch is not None:
        parts.append(f"epoch {progress.epoch:.2f}")
    parts.append(f"{progress.tokens_per_second:,.0f} tokens/s")
    if progress.mfu is not None:
        parts.append(f"MFU {progress.mfu:.1%}")
    if progress.loss_scale != 1:
        parts.append(f"loss scale {progress.loss_scale:g}")
    if skipped := sum(count for _, count in progress.skips):
        parts.append(f"{skipped} skipped")
    return "  ".join(parts)


class Narrator:
    """Turns events into lines. It says each thing once, though ranks may report it again."""

    def __init__(self) -> None:
        self._last_progress: Progress | None = None
        self._last_checkpoint: Saved | None = None
        self._last_activity: Activity | None = None
        self._waiting = False

    def milestones(self, event: RankEvent) -> Iterator[str]:
        if event.setup:
            yield from filter(None, (describe_setup(event.setup), describe_layout(event.setup)))
        if event.note:
            yield event.note
        warnings = event.warning, event.suspect and event.suspect.message, event.snapshot_trouble
        yield from (f"Warning: {warning}" for warning in warnings if warning)
        if (wait := event.storage) and bool(wait.seconds) != self._waiting:
            self._waiting = not self._waiting
            yield f"Waiting for storage: {wait.message}" if self._waiting else "Storage is back."

    def everything(self, event: RankEvent) -> Iterator[str]:
        yield from self.milestones(event)
        # Downloads interrupt loading, which would then be announced again.
        if event.activity and event.activity not in (self._last_activity, Activity.DOWNLOADING):
            self._last_activity = event.activity
            if event.activity in _ANNOUNCED:
                yield event.activity.capitalize()
        if (progress := event.progress) and progress != self._last_progress:
            self._last_progress = progress
            left, total = JobProgress.of(progress).eta_seconds, progress.total_steps
            line = f"step {progress.step}{f'/{total}' if total else ''}  {figures(progress)}"
            yield line.rstrip() if left is None else f"{line}  {timedelta(seconds=left)} left"
        # A checkpoint that comes with the setup is that of a run that had already finished.
        saved = None if event.only_found or event.setup else event.checkpoint
        if saved and saved != self._last_checkpoint:
            self._last_checkpoint = saved
            yield f"Checkpoint at step {saved.step}"
