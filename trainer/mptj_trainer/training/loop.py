"""The training loop of one round, from a loaded model to a stop or to the last step."""

import gc
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, pairwise

import torch
import torch.distributed as dist

from mptj_api.protocol import Activity, Progress, Setup
from mptj_api.spec import JobSpec
from mptj_api.spec.job import DEFAULT_CHECKPOINT_SECONDS
from mptj_trainer.data import Corpus, step_rows
from mptj_trainer.model.attention import fastest_kernels
from mptj_trainer.model.numerics import Numerics
from mptj_trainer.model.sharding import ShardedModel
from mptj_trainer.model.weights import seed_from
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.output.checkpoints.checkpointer import Checkpointer
from mptj_trainer.ranks.faults import DivergedError
from mptj_trainer.ranks.world import World
from mptj_trainer.training.feed import Feed, Share
from mptj_trainer.training.measurements import ComputeTimer, Speedometer
from mptj_trainer.training.profiling import Profiler
from mptj_trainer.training.schedule import learning_rate
from mptj_trainer.training.step import Stepper, StepResult
from mptj_trainer.training.step_logging import Journal

_MAX_UNREAD_STEPS = 50
"""However seldom steps are logged, divergence is noticed within so many."""
_COLLECT_EVERY_STEPS = 200
_LONG_STEP_SHARE_OF_GRACE = 0.05
"""Agreeing a step ahead delays a stop by one step. Steps above this share of the grace period don't
do it, so that the checkpoint has the time."""


class StopAgreed(Exception):
    """Some rank was asked to stop, and now all know."""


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


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _seed_dropout(device: torch.device, seed: int) -> None:
    """Unlike `torch.manual_seed`, which formats a traceback for each kind of device not in use."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class Loop:
    def __init__(self, parts: Parts, state: RunState) -> None:
        self.state = state
        self._parts, self._world, self._training = parts, parts.world, parts.spec.training
        self._total = parts.setup.total_steps
        self._unread: list[StepResult] = []
        self._speed = Speedometer()
        self._compute = ComputeTimer(parts.sharded.blocks, parts.world.device)
        self._saved_at = time.monotonic()
        self._has_evaluated = self._has_stepped = False
        self._step_seconds = math.inf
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
            self._read_results()
            finished = False
        else:
            finished = True
        self._world.channel.send(warming_up=False)
        self._save()
        self._world.channel.begin(Activity.SAVING)
        self._parts.profiler.finish()
        self._parts.checkpointer.wait()
        return finished

    def _train(self) -> None:
        parts, training, first = self._parts, self._training, self.state.step + 1
        if parts.journal.lacks_step_of(self.state):
            self._evaluate_and_log()
        # That logged the previous round's last step, with that round's world size and scale.
        numerics = Numerics.start(
            parts.setup.precision, parts.spec.precision.loss_scale, self.state.numerics
        )
        self.state = self.state.but(numerics=numerics, world_size=self._world.size)
        steps, rows = range(first, self._total + 1), parts.corpus.train
        size, seed, epochs = training.global_batch_size, training.seed, training.epochs
        shares = Feed(rows, self._world, parts.setup.micro_batch_size).shares(
            step_rows(len(rows), seed=seed, step=step, batch_size=size, epochs=epochs)
            for step in steps
        )
        self._world.channel.begin(Activity.COMPILING if parts.compiled else Activity.TRAINING)
        self._speed.resume()
        for step, (share, following) in zip(steps, pairwise(chain(shares, [None])), strict=True):
            assert share is not None
            self._next_share = following
            with parts.profiler.step(step):
                self._step(step, share)
            if step == first:
                self._after_first_step()
            if self._is_checkpointed(step):
                self._save()
            if self._is_logged(step):
                self._evaluate_and_log()
            if step % _COLLECT_EVERY_STEPS == 0:
                gc.collect()

    def _step(self, step: int, share: Share) -> None:
        parts, world, logged = self._parts, self._world, self._is_logged(step)
        parts.checkpointer.raise_if_failed()
        targets, tokens, overdue, long_steps = self._agree(self._proposal or self._propose(share))
        if overdue:
            self._save()
        # The next step's reduction goes on beside this step, so that no rank waits for it.
        ahead = None if long_steps else self._next_share
        self._proposal = self._propose(ahead) if ahead else None
        began = time.monotonic()
        _seed_dropout(world.device, seed_from(self._training.seed, step, world.rank))
        with self._compute.timing() if logged else nullcontext():
            result = parts.stepper.train(
                share,
                targets=targets,
                tokens=tokens,
                rate=learning_rate(self._training, step, self._total),
                scale=self.state.numerics.scale,
                sample=logged,
            )
        self._unread.append(result)
        world.channel.send(worked=True, step=step)
        adapts = self.state.numerics.adapts(parts.spec.precision.loss_scale)
        if logged or adapts or len(self._unread) >= _MAX_UNREAD_STEPS:
            self._read_results()
        self._step_seconds = time.monotonic() - began
        if logged:
            self.state = self.state.but(progress=self._progress(result))

    def _propose(self, share: Share) -> Callable[[], list[int]]:
        """Begin the one small reduction that a batch needs."""
        grace = self._parts.spec.recovery.grace_period_seconds
        long_steps = self._step_seconds > _LONG_STEP_SHARE_OF_GRACE * grace
        votes = self._checkpoint_overdue(), long_steps, self._world.channel.stop_requested
        return self._world.begin_adding((share.target_count, share.token_count, *votes))

    def _agree(self, proposal: Callable[[], list[int]]) -> tuple[int, int, bool, bool]:
        """The batch's targets and tokens, whether to checkpoint, and whether steps are long."""
        targets, tokens, overdue, long_steps, stop = proposal()
        if stop:
            raise StopAgreed
        return targets, tokens, bool(overdue), bool(long_steps)

    def _after_first_step(self) -> None:
        """Warming up and compiling are start-up, and no measure of speed."""
        self._read_results()
        if not self._is_logged(self.state.step):
            self._speed.read()
        gc.collect()  # The compiler's garbage can hold device memory.
        gc.freeze()
        self._speed.resume()
        self._has_stepped = True
        self._world.channel.send(warming_up=False)
        self._world.channel.begin(Activity.TRAINING)

    def _read_results(self) -> None:
        """Catch up with the device: the only place where the loop waits for it."""
        results, self._unread = self._unread, []
        for result in results:
            loss, grad_norm, _ = result.read()
            state = self.state
            numerics = state.numerics.after(loss, grad_norm, self._parts.spec.precision.loss_scale)
            self.state = state.but(
                step=state.step + 1, numerics=numerics, tokens=state.tokens + result.tokens
            )
            if what := numerics.divergence(self.state.step, self._total, loss=loss):
                self._world.confirm()
                self._parts.checkpointer.roll_back()
                raise DivergedError(what)
        if results:
            seconds = self._speed.lap(len(results), sum(result.tokens for result in results))
            self.state = self.state.but(kept_seconds=self.state.kept_seconds + seconds)

    def _progress(self, result: StepResult) -> Progress:
        state, device, peak = self.state, self._world.device, self._parts.peak_tokens_per_second
        loss, grad_norm, underflow = result.read()
        step_seconds, tokens_per_second = self._speed.read()
        return Progress(
            step=state.step,
            total_steps=self._total,
            loss=_finite(loss),
            eval_loss=state.progress.eval_loss if state.progress else None,
            grad_norm=_finite(grad_norm),
            learning_rate=learning_rate(self._training, state.step, self._total),
            loss_scale=result.scale,
            grad_underflow_ratio=underflow,
            skips=state.numerics.skips,
            tokens=state.tokens,
            tokens_per_second=tokens_per_second,
            step_seconds=step_seconds,
            mfu=tokens_per_second / peak if peak else None,
            kept_seconds=state.kept_seconds,
            compute_seconds=self._compute.seconds(),
            gpu_memory_peak_bytes=(
                torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
            ),
        )

    def _evaluate_and_log(self) -> None:
        """If the round stops in here, the next evaluates and logs the step from its checkpoint."""
        progress = self.state.progress
        assert progress is not None
        evaluated = self._is_evaluated(progress.step)
        if evaluated:
            self.state = self.state.but(progress=progress.but(eval_loss=self._evaluate()))
            self._speed.resume()
        self._world.confirm()
        self._parts.journal.log(self.state, evaluated=evaluated)

    def _evaluate(self) -> float | None:
        parts, world = self._parts, self._world
        assert parts.corpus.eval is not None
        compiles = parts.compiled and not self._has_evaluated
        world.channel.begin(Activity.COMPILING if compiles else Activity.EVALUATING)
        world.channel.send(warming_up=not self._has_evaluated)
        total, count = torch.zeros((), dtype=torch.float64, device=world.device), 0
        with parts.sharded.evaluating():
            for share in Feed(parts.corpus.eval, world, parts.setup.micro_batch_size).all_rows():
                count += self._agree(self._propose(share))[0]
                total += parts.stepper.loss_sum(share)
                world.channel.begin(Activity.EVALUATING)
        dist.all_reduce(total)
        self._has_evaluated = True
        loss = _finite(total.item() / max(count, 1))
        world.channel.send(warming_up=not self._has_stepped)
        world.channel.begin(Activity.TRAINING)
        return loss

    def _save(self) -> None:
        self._read_results()
        self._saved_at = time.monotonic()
        if self.state.step > self._parts.checkpointer.last_step:
            self._world.channel.begin(Activity.SAVING)
            self._world.confirm()
            self._parts.checkpointer.save(self.state, self._parts.journal.flush)
            self._world.channel.begin(Activity.TRAINING)
            self._speed.resume()

    def _checkpoint_overdue(self) -> bool:
        output = self._parts.spec.output
        interval = output.checkpoint_every_seconds or DEFAULT_CHECKPOINT_SECONDS
        by_time = self._world.is_lead and not output.checkpoint_every_steps
        return by_time and time.monotonic() - self._saved_at >= interval

    def _is_checkpointed(self, step: int) -> bool:
        return self._falls_on(step, self._parts.spec.output.checkpoint_every_steps)

    def _is_evaluated(self, step: int) -> bool:
        has_data = self._parts.corpus.eval is not None
        return has_data and self._falls_on(step, self._training.eval_every_steps)

    def _is_logged(self, step: int) -> bool:
        return self._falls_on(step, self._training.log_every_steps) or self._is_evaluated(step)

    def _falls_on(self, step: int, interval: int | None) -> bool:
        return step == self._total or (interval is not None and step % interval == 0)
