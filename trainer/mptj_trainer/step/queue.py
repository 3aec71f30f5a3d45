"""The steps that the device has been given, until the host has read what became of them."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from mptj_api.protocol.figures import Verdicts
from mptj_api.spec import JobSpec
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.parallel.mesh import Mesh
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.parallel.weights import seed_from
from mptj_trainer.ranks.faults import DivergedError, GradientsDivergedError
from mptj_trainer.step.feed import Share
from mptj_trainer.step.layer_watch import LayerWatch
from mptj_trainer.step.measurements import ComputeTimer, Speedometer
from mptj_trainer.step.schedule import learning_rate
from mptj_trainer.step.stepper import StepOrder, Stepper, StepResult
from mptj_trainer.step.suspects.gate import Gate
from mptj_trainer.step.suspects.replay import Replayer, Withheld


class StopAgreed(Exception):
    """Some rank was asked to stop, or can't be trusted, and now all know."""


@dataclass(frozen=True)
class _Unread:
    order: StepOrder
    result: StepResult
    buffers: dict[str, Tensor]
    """The model's buffers before the step, whose forward passes may change them."""


class StepQueue:
    """Takes steps and reads their results. Without a replayer, no step is ever withheld."""

    def __init__(
        self,
        spec: JobSpec,
        total_steps: int,
        sharded: ShardedModel,
        stepper: Stepper,
        layers: LayerWatch,
        replayer: Replayer | None,
    ) -> None:
        world = sharded.mesh.world
        self.sharded, self.layers, self.replayer = sharded, layers, replayer
        self.speed = Speedometer()
        self.compute = ComputeTimer(sharded.blocks, world.device)
        self.last: StepResult | None = None
        """The latest result that was read."""
        self._spec, self._total, self._world = spec, total_steps, world
        self._stepper, self._mesh = stepper, sharded.mesh
        self._changing = list(sharded.buffers()) if replayer else []
        """The buffers that a forward pass may change."""
        self._gate = Gate(world.device)
        self._unread: deque[_Unread] = deque()

    def __len__(self) -> int:
        return len(self._unread)

    @property
    def holds_a_suspect_step(self) -> bool:
        """Whether an unread step is withheld, as far as this rank knows without waiting."""
        return bool(self._unread) and self._gate.is_known_shut

    def begin(self, state: RunState) -> None:
        self._gate.open(state.recent)
        self.speed.resume()

    def take(self, order: StepOrder, share: Share, state: RunState) -> None:
        """Queue a step. `state` may lag behind: a loss scale that adapts leaves no step unread."""
        buffers = {name: buffer.clone() for name, buffer in self._buffers().items()}
        forgives = state.numerics.can_lower(self._spec.precision.loss_scale)
        gate = partial(self._gate.withholds, forgives_overflow=forgives)
        self.rewind(order.step, {}, self._mesh)
        measuring = self.layers.measuring() if order.logged else nullcontext()
        with measuring, self.compute.timing() if order.logged else nullcontext():
            result = self._stepper.train(
                share,
                order,
                rate=self._rate(order),
                scale=state.numerics.scale,
                gate=gate if self.replayer else None,
            )
        self._unread.append(_Unread(order, result, buffers))

    def read(self, state: RunState, *, long_steps: bool) -> tuple[RunState, Exception | None]:
        """Wait for the device. Return the state, and the error that ends the round, if any.

        Replays of long steps could outlast the grace period: a stop leaves those to the next round.
        """
        if not self._unread:
            return state, None
        self._unread[-1].result.read()
        self._find_changing_buffers()
        seconds = self.speed.lap(len(self), sum(each.order.tokens for each in self._unread))
        state, error = state.but(kept_seconds=state.kept_seconds + seconds), None
        behind: deque[StepOrder] = deque()
        while self._unread and not error:
            unread = self._unread.popleft()
            if not unread.result.was_withheld:
                state, error = self._count(state, unread.result, measured=unread.order.logged)
            else:
                behind.extendleft(each.order for each in reversed(self._unread))
                self._unread.clear()
                if all(self._world.add_up([long_steps, self._world.channel.stop_requested])):
                    self.rewind(unread.order.step, unread.buffers, self._mesh)
                    return state, StopAgreed()
                state, error = self._judge(state, unread)
            if not self._unread:
                self._gate.open(state.recent)
                if behind and not error:
                    order = behind.popleft()
                    self.take(order, self._share(order), state)
        self.speed.resume()
        return state, error

    def read_later(self, state: RunState) -> Callable[[], RunState | None]:
        """Return a call that gives the state after the unread steps, once the device is there.

        The call gives None if a step was withheld, or the run diverged.
        """
        results = [each.result.sent_to_host() for each in self._unread]
        seconds = state.kept_seconds + (self.speed.since_lap() if results else 0)

        def read() -> RunState | None:
            reached = state.but(kept_seconds=seconds)
            for result in results:
                reached, error = self._after(reached, result)
                if error or result.was_withheld:
                    return None
            return reached

        return read

    def _judge(self, state: RunState, unread: _Unread) -> tuple[RunState, Exception | None]:
        assert self.replayer
        order = unread.order
        rewind = partial(self.rewind, order.step)
        withheld = Withheld(
            step=order.step,
            share=self._share(order),
            rate=self._rate(order),
            result=unread.result,
            limits=state.recent.limits(),
            buffers=unread.buffers,
            rewind=rewind,
        )
        judged, counts = self.replayer.judge(withheld), dict(state.verdicts or Verdicts())
        counts[judged.verdict] += 1
        state = state.but(verdicts=Verdicts(**counts))
        if judged.fault:
            rewind(unread.buffers, self._mesh)
            return state, judged.fault
        measured = order.logged or not judged.result.figures().isfinite().all()
        return self._count(
            state, judged.result, measured=measured, spike=judged.spike, left_out=judged.left_out
        )

    def _count(
        self, state: RunState, result: StepResult, *, measured: bool, **judged: bool
    ) -> tuple[RunState, Exception | None]:
        state, error = self._after(state, result, **judged)
        self.last = result
        if measured and not error:
            state = self.layers.after_step(state, result.scale)
        return state, error

    def _after(
        self, state: RunState, result: StepResult, *, spike: bool = False, left_out: bool = False
    ) -> tuple[RunState, DivergedError | None]:
        """Return the state after one more step, and the error if the run has diverged."""
        loss, grad_norm, _ = result.read()
        numerics = state.numerics.after(loss, grad_norm, self._spec.precision.loss_scale)
        state = state.but(
            step=state.step + 1,
            numerics=state.numerics.after_left_out() if left_out else numerics,
            recent=state.recent.after(loss, grad_norm, spike=spike),
            tokens=state.tokens + result.order.tokens,
        )
        what = state.numerics.divergence(state.step, self._total, loss=loss)
        error = GradientsDivergedError if numerics.may_be_a_kernels_fault(loss) else DivergedError
        return state, error(what) if what else None

    def _buffers(self) -> dict[str, Tensor]:
        found = self.sharded.buffers() if self._changing else {}
        return {name: found[name] for name in self._changing}

    def _find_changing_buffers(self) -> None:
        """Find the buffers that the first step changed. Only those are copied for a replay."""
        if self._changing and self.last is None:
            before, now = self._unread[0].buffers, self._buffers()
            changed = self._world.add_up([not now[name].equal(before[name]) for name in now])
            self._changing = list(compress(now, changed))

    def _share(self, order: StepOrder) -> Share:
        assert self.replayer
        return self.replayer.feed.share(order.batch, self._mesh.batch).cut_to(order.plan)

    def _rate(self, order: StepOrder) -> float:
        return learning_rate(self._spec.training, order.step, self._total)

    def rewind(self, step: int, buffers: dict[str, Tensor], mesh: Mesh) -> None:
        """Set the buffers, the stretch and the random seed for one rank's passes of a step."""
        self.sharded.play(mesh)
        for name, buffer in self._buffers().items() if buffers else ():
            buffer.copy_(buffers[name])
        # Unlike `torch.manual_seed`, which formats a traceback for each kind of device not in use.
        seed = seed_from(self._spec.training.seed, step, mesh.role)
        torch.default_generator.manual_seed(seed)
        if self._world.device.type == "cuda":
            torch.cuda.manual_seed(seed)
