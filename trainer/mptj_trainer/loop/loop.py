"""The training loop of one round, from a loaded model to a stop or to the last step."""

import gc
import math
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise

import torch
from transformers import PreTrainedTokenizerBase

from mptj_api.protocol.figures import Progress, Setup
from mptj_api.protocol.up import Activity
from mptj_api.spec import JobSpec
from mptj_api.wire import finite
from mptj_trainer.data import Corpus
from mptj_trainer.loop.best import Best
from mptj_trainer.loop.cadence import SaveSchedule
from mptj_trainer.loop.evaluation import Evaluation, evaluate
from mptj_trainer.loop.journal import Journal
from mptj_trainer.loop.profiling import Profiler
from mptj_trainer.loop.snapshots import Describe, Snapshots
from mptj_trainer.model.attention import fastest_kernels
from mptj_trainer.model.source.rope import rescales_with_length
from mptj_trainer.numerics.scaling import Numerics
from mptj_trainer.output.checkpoints.checkpoint import CheckpointManifest, RunState
from mptj_trainer.output.checkpoints.checkpointer import Checkpointer
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.ranks.faults import DivergedError
from mptj_trainer.ranks.world import World
from mptj_trainer.step.buckets import NO_BUCKETS, Buckets, PassPlan, PassShape
from mptj_trainer.step.feed import Feed, Share
from mptj_trainer.step.first_passes import FirstPasses
from mptj_trainer.step.layer_watch import LayerWatch
from mptj_trainer.step.queue import StepOrder, StepQueue, StopAgreed
from mptj_trainer.step.schedule import learning_rate
from mptj_trainer.step.stepper import Stepper, StepResult
from mptj_trainer.step.suspects.replay import Replayer
from mptj_trainer.step.suspects.step_reports import Casebook
from mptj_trainer.stores.folders import Folder

_MAX_UNREAD_STEPS = 50
"""However seldom steps are logged, divergence is noticed within so many."""
_COLLECT_EVERY_STEPS = 200
_LONG_STEP_SHARE_OF_GRACE = 0.05
"""Agreeing a step ahead delays a stop by one step. Steps above this share of the grace period don't
do it, so that the checkpoint has the time."""


@dataclass(frozen=True)
class Parts:
    """What a round has set up by the time it can train."""

    spec: JobSpec
    setup: Setup
    world: World
    corpus: Corpus
    sharded: ShardedModel
    stepper: Stepper
    checkpointer: Checkpointer
    journal: Journal
    profiler: Profiler
    compiled: bool
    peak_tokens_per_second: float | None
    """What an MFU of 1 would be, if the device is known."""
    snapshots: Snapshots | None = None
    layers: LayerWatch | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    output: Folder | None = None


@dataclass(frozen=True)
class _Agreed:
    """What all ranks have added up for a batch."""

    targets: int
    tokens: int
    overdue: bool
    """A checkpoint is."""
    long_steps: bool
    suspect: bool
    """An unread step is withheld, and so would this one be."""
    plan: PassPlan


def _buckets(parts: Parts) -> Buckets:
    """No buckets if rows are packed full, or if a shorter pass would give other results."""
    data, training = parts.spec.data, parts.spec.training
    if data.packing or rescales_with_length(parts.sharded.model.config, data.sequence_length):
        return NO_BUCKETS
    full = PassShape(parts.setup.micro_batch_size, data.sequence_length)
    share_rows = math.ceil(training.global_batch_size / parts.world.size)
    config = parts.sharded.model.config.get_text_config()
    chunk = getattr(config, "mamba_chunk_size", 0) or getattr(config, "chunk_size", 0) or 0
    return Buckets.within(full, share_rows, training.micro_batch_size, chunk)


def _replayer(parts: Parts, feed: Feed) -> Replayer | None:
    spikes = parts.spec.training.spikes
    if spikes == "ignore" or parts.output is None or parts.tokenizer is None:
        return None
    return Replayer(
        world=parts.world,
        sharded=parts.sharded,
        stepper=parts.stepper,
        feed=feed,
        casebook=Casebook(parts.world, parts.output, parts.corpus.train, parts.tokenizer),
        measuring=parts.layers.measuring if parts.layers else nullcontext,
        compiled=parts.compiled,
        skips_spikes=spikes == "skip",
    )


class Loop:
    def __init__(self, parts: Parts, state: RunState) -> None:
        self.state = state
        self.handed_over = False
        """The round has stopped at a snapshot, and no checkpoint."""
        self._parts, self._world, self._training = parts, parts.world, parts.spec.training
        self._total = parts.setup.total_steps
        self._buckets = _buckets(parts)
        self._feed = Feed(parts.corpus.train, parts.world, parts.setup.micro_batch_size)
        self._replayer = _replayer(parts, self._feed)
        self._steps = StepQueue(
            *(parts.spec, self._total, parts.world, parts.sharded, parts.stepper),
            *(parts.layers, self._replayer),
        )
        self._speed = self._steps.speed
        self._fault: Exception | None = None
        self._snapshots = parts.snapshots or Snapshots(parts.world)
        self._schedule = SaveSchedule(parts.world, parts.checkpointer, parts.spec.output)
        self._first_passes = FirstPasses(
            parts.sharded.objective,
            parts.world,
            model_version=lambda: parts.layers.model_version if parts.layers else 0,
            compiled=parts.compiled,
        )
        self._step_seconds = math.inf
        self._best: Best | None = None
        if parts.spec.output.keep_best:
            at_hand = {state.step, *parts.checkpointer.stored_steps()}
            self._best = Best(parts.journal.found.eval_losses, at_hand)
        self._next_share: Share | None = None
        self._proposal: Callable[[], list[int]] | None = None

    def run(self) -> bool:
        """Train, and say whether to the end. Either way, the last step is committed."""
        # Ranks that collect garbage at different steps each hold up all the others.
        gc.freeze()
        gc.disable()
        try:
            with fastest_kernels(self._world.device):
                self._train()
        except StopAgreed:
            with suppress(StopAgreed):  # A withheld step may be left to the next round.
                self._read_results()
            finished = False
        else:
            finished = True
        self._world.channel.send(warming_up=False)
        self.handed_over = not finished and self._hand_over()
        if not self.handed_over:
            self._save(is_last=True)
        self._world.channel.begin(Activity.SAVING)
        self._parts.profiler.finish()
        if not self.handed_over:
            self._parts.checkpointer.wait()
            if self._best_step == self.state.step:  # It may have been saved before it was known.
                self._parts.journal.flush()
                self._parts.checkpointer.prune(self.state.step)
        self._snapshots.wait()
        if self._fault:
            self._world.meet()
            raise self._fault
        if self._replayer:
            self._replayer.casebook.wait(patiently=finished)
        return finished

    @property
    def _best_step(self) -> int | None:
        return self._best.step if self._best else None

    def _hand_over(self) -> bool:
        """Whether the next round can do with a snapshot, and no worker need wait for storage."""
        world, channel = self._world, self._world.channel

        def is_allowed() -> bool:
            must_checkpoint, leaving = world.add_up([channel.must_checkpoint, channel.leaving])
            return not must_checkpoint and leaving < world.size

        if not is_allowed():
            return False
        channel.begin(Activity.SAVING)
        if self._best_step == self._parts.checkpointer.last_step:
            self._parts.checkpointer.wait()  # Or the next round would go on without it.
        is_safe = self._snapshots.take_last(self.state.step, self._capture)
        return is_safe and is_allowed()  # More workers may be leaving by now.

    def _train(self) -> None:
        parts, training, first = self._parts, self._training, self.state.step + 1
        self._catch_up()
        steps, corpus = range(first, self._total + 1), parts.corpus
        size, seed, epochs = training.global_batch_size, training.seed, training.epochs
        shares = self._feed.shares(
            corpus.step_rows(seed=seed, step=step, batch_size=size, epochs=epochs) for step in steps
        )
        self._world.channel.begin(Activity.COMPILING if parts.compiled else Activity.TRAINING)
        self._steps.begin(self.state)
        self._speed.resume()
        for step, (share, following) in zip(steps, pairwise(chain(shares, [None])), strict=True):
            assert share is not None
            self._next_share = following
            with parts.profiler.step(step):
                self._step(step, share)
            if self._first_passes.under_way:
                self._after_warm_up()
            if step < self._total and self._best_is_committed():
                self._snapshots.after_step(step, self._capture, self._next_save(step))
            if self._is_checkpointed(step):
                self._save(may_put_off=True)
            if self._is_logged(step):
                self._evaluate_and_log()
            if step % _COLLECT_EVERY_STEPS == 0:
                gc.collect()

    def _catch_up(self) -> None:
        """Do what the step that the round starts from still lacks."""
        parts = self._parts
        if progress := self.state.progress:
            self.state = self.state.but(progress=progress.but(best_step=self._best_step))
        # Workers that have left wait for this, and a lost one has taken some mirrors with it.
        self._snapshots.take_now(self.state.step, self._capture)
        if parts.journal.lacks_step_of(self.state):
            self._evaluate_and_log()
        # That logged the previous round's last step, with that round's world size and scale.
        earlier = self.state.numerics if self.state.step else None  # Step 0 has tried no scale.
        numerics = Numerics.start(parts.setup.precision, parts.spec.precision.loss_scale, earlier)
        self.state = self.state.but(numerics=numerics, world_size=self._world.size)
        if self.state.step == 0:
            self._evaluate_at_start()
        self._save_if_best()
        self._make_up_missed_save()
        if self._best and (warning := self._best.warning()):
            self._world.warn(warning)

    def _make_up_missed_save(self) -> None:
        """Begin a checkpoint if a fault has cut the last that was due short.

        After two, training waits for it. A fault in each save then stops all progress, and counts.
        """
        if missed := self._schedule.missed_by(self.state.step):
            self._save(may_put_off=True)
        if missed > 1:
            self._world.channel.begin(Activity.SAVING)
            self._parts.checkpointer.is_held_up()

    def _evaluate_at_start(self) -> None:
        journal, scale = self._parts.journal, self.state.numerics.scale
        line = Progress(
            step=0, total_steps=self._total, loss_scale=scale, best_step=self._best_step
        )
        if 0 in journal.found.eval_losses:
            self.state = journal.with_last_evaluation(self.state.but(progress=line))
        elif self._training.eval_at_start and self._parts.corpus.eval is not None:
            self.state = self.state.but(progress=line)
            self._evaluate_and_log()

    def _step(self, step: int, share: Share) -> None:
        parts, world, logged = self._parts, self._world, self._is_logged(step)
        parts.checkpointer.raise_if_failed()
        agreed = self._agree(self._proposal or self._propose(share))
        if agreed.suspect:
            self._read_results()
        if agreed.overdue and not self._snapshots.would_hold_up_save(step - 1):
            self._save(may_put_off=True)
        # The next step's reduction goes on beside this step, so that no rank waits for it.
        ahead = None if agreed.long_steps else self._next_share
        self._proposal = self._propose(ahead) if ahead else None
        began = time.monotonic()
        order = StepOrder(step, share.batch, agreed.targets, agreed.tokens, logged, agreed.plan)
        self._steps.take(order, share.cut_to(agreed.plan), self.state)
        parts.journal.finish_logging()
        world.channel.send(worked=True, step=step)
        adapts = self.state.numerics.adapts(parts.spec.precision.loss_scale)
        if logged or adapts or len(self._steps) >= _MAX_UNREAD_STEPS:
            if math.isinf(self._step_seconds):
                self._step_seconds = time.monotonic() - began
            self._read_results()
        self._step_seconds = time.monotonic() - began
        if logged:
            assert self._steps.last
            self.state = self.state.but(progress=self._progress(self._steps.last))

    @property
    def _has_long_steps(self) -> bool:
        grace = self._parts.spec.recovery.grace_period_seconds
        return self._step_seconds > _LONG_STEP_SHARE_OF_GRACE * grace

    def _propose(self, share: Share) -> Callable[[], list[int]]:
        """Begin the one small reduction that a batch needs."""
        votes = (
            self._has_long_steps,
            self._world.channel.stop_requested,
            self._steps.holds_a_suspect,
        )
        counts = share.target_count, share.token_count
        sums = *counts, *votes, *self._schedule.proposal()
        return self._world.hosts.begin_numbers(sums, maxima=self._buckets.demand(share.lengths))

    def _agree(self, proposal: Callable[[], list[int]]) -> _Agreed:
        targets, tokens, long_steps, stop, suspect, overdue, *rest = proposal()
        self._schedule.unsaved_from, self._schedule.every_steps, *demand = rest
        if stop:
            raise StopAgreed
        plan = self._buckets.plan(demand)
        return _Agreed(targets, tokens, bool(overdue), bool(long_steps), bool(suspect), plan)

    def _after_warm_up(self) -> None:
        """Finish a step that had a first pass. Its time is no measure of speed."""
        self._read_results()
        if not self._is_logged(self.state.step):
            self._speed.read()
        self._first_passes.finish(then=Activity.TRAINING)
        self._speed.resume()

    def _read_results(self) -> None:
        """Catch up with the device: the only place where the loop waits for it."""
        self._parts.journal.finish_logging()
        self.state, error = self._steps.read(self.state, long_steps=self._has_long_steps)
        if isinstance(error, DivergedError):
            self._world.confirm()
            self._parts.checkpointer.roll_back(self._best_step)
            raise error
        if error:
            self._fault = None if isinstance(error, StopAgreed) else error
            raise StopAgreed

    def _capture(self) -> Describe:
        """What a snapshot needs besides its tensors, without waiting for the device."""
        reached, lines = self._steps.read_later(self.state), self._parts.journal.undurable()
        saved_at = self._schedule.committed_at

        def describe() -> CheckpointManifest | None:
            if (state := reached()) is None:
                return None
            return CheckpointManifest(
                state=state,
                time=time.time(),
                header_checksums=[],
                history=lines,
                unsaved_seconds=time.monotonic() - saved_at,
            )

        return describe

    def _progress(self, result: StepResult) -> Progress:
        state, device, peak = self.state, self._world.device, self._parts.peak_tokens_per_second
        loss, grad_norm, underflow = result.read()
        step_seconds, tokens_per_second = self._speed.read()
        last = state.progress or Progress(step=0, total_steps=self._total)
        return Progress(
            step=state.step,
            total_steps=self._total,
            loss=finite(loss),
            eval_loss=last.eval_loss,
            eval_step=last.eval_step,
            eval_losses=last.eval_losses,
            best_step=self._best_step,
            epoch=self._epoch(),
            grad_norm=finite(grad_norm),
            learning_rate=learning_rate(self._training, state.step, self._total),
            loss_scale=result.scale,
            grad_underflow_ratio=underflow,
            skips=state.numerics.skips,
            verdicts=state.verdicts,
            layers=self._parts.layers.figures if self._parts.layers else None,
            tokens=state.tokens,
            tokens_per_second=tokens_per_second,
            step_seconds=step_seconds,
            mfu=tokens_per_second / peak if peak else None,
            kept_seconds=state.kept_seconds,
            compute_seconds=self._steps.compute.seconds(),
            compute_tokens=result.own_tokens,
            gpu_memory_peak_bytes=(
                torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
            ),
        )

    def _epoch(self) -> float:
        size, epochs = self._training.global_batch_size, self._training.epochs
        return self._parts.corpus.epochs_after(step=self.state.step, batch_size=size, epochs=epochs)

    def _evaluate_and_log(self) -> None:
        """If the round stops in here, the next evaluates and logs the step from its checkpoint."""
        progress = self.state.progress
        assert progress is not None
        evaluated, named = not progress.step or self._is_evaluated(progress.step), None
        if evaluated:
            evaluation = self._evaluate()
            progress, named = evaluation.added_to(progress), evaluation.by_name
            if self._best:
                self._best.consider(progress.step, evaluation.loss)
            self._speed.resume()
        progress = progress.but(epoch=self._epoch(), best_step=self._best_step)
        self.state = self.state.but(progress=progress)
        self._parts.journal.begin_logging(self.state, evaluated=evaluated, named_losses=named)
        # Otherwise the other ranks are waited for once the GPU has the next step to work on.
        if evaluated or self._has_long_steps or self._world.device.type == "cpu":
            self._parts.journal.finish_logging()
        self._save_if_best()

    def _evaluate(self) -> Evaluation:
        parts, world, micro = self._parts, self._world, self._parts.setup.micro_batch_size
        evals = parts.corpus.evals.items()
        feeds = {name: Feed(rows, world, micro, self._buckets) for name, rows in evals}
        world.channel.begin(Activity.EVALUATING)
        with parts.sharded.evaluating():
            evaluation = evaluate(
                self.state.step, feeds, parts.stepper, world, self._agree_on, self._first_passes
            )
        world.channel.begin(Activity.TRAINING)
        return evaluation

    def _agree_on(self, share: Share) -> tuple[int, PassPlan]:
        agreed = self._agree(self._propose(share))
        return agreed.targets, agreed.plan

    def _save_if_best(self) -> None:
        """This can't be put off while storage is away: the next step changes the weights."""
        if self._lacks_best():
            self._save()

    def _lacks_best(self) -> bool:
        step = self.state.step
        return self._best_step == step and not self._parts.checkpointer.has(step)

    def _best_is_committed(self) -> bool:
        return self._best_step is None or self._best_step < self._schedule.unsaved_from

    def _save(self, *, may_put_off: bool = False, is_last: bool = False) -> None:
        """Begin a checkpoint, unless the step has one.

        With `may_put_off`, training goes on while the save before waits for storage, and this one
        follows it. A stop's save takes no snapshot, as no step will change the model.
        """
        checkpointer = self._parts.checkpointer
        self._read_results()
        # Captured before the clock restarts: the snapshot may outlive an unfinished checkpoint.
        lend = None if is_last else partial(self._snapshots.lend, self.state.step, self._capture())
        self._schedule.restart_clock()
        if self.state.step > checkpointer.last_step or self._lacks_best():
            self._world.channel.begin(Activity.SAVING)
            self._schedule.is_owed = may_put_off and checkpointer.is_held_up()
            if not self._schedule.is_owed:
                self._world.confirm()
                checkpointer.save(self.state, self._parts.journal.flush, lend)
            self._world.channel.begin(Activity.TRAINING)
            self._speed.resume()

    def _next_save(self, step: int) -> int:
        """The first step from this one on that is known to be saved, or may be the best."""
        best_every = self._training.eval_every_steps if self._best else None
        intervals = filter(None, (self._schedule.every_steps, best_every))
        return min([self._total, *(step + -step % every for every in intervals)])

    def _is_checkpointed(self, step: int) -> bool:
        return self._falls_on(step, self._schedule.every_steps or None)

    def _is_evaluated(self, step: int) -> bool:
        has_data = self._parts.corpus.eval is not None
        return has_data and self._falls_on(step, self._training.eval_every_steps)

    def _is_logged(self, step: int) -> bool:
        return self._falls_on(step, self._training.log_every_steps) or self._is_evaluated(step)

    def _falls_on(self, step: int, interval: int | None) -> bool:
        return step == self._total or (interval is not None and step % interval == 0)
