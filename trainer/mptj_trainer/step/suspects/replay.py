"""Doing a withheld step again, on other ranks and on its own, and acting on what comes out."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from operator import gt

import torch
from torch import Tensor

from mptj_api.protocol.up import SuspectStep
from mptj_trainer.data import IGNORED
from mptj_trainer.numerics.evidence import Excess, ModuleRanges
from mptj_trainer.parallel.mesh import Mesh
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.ranks.exchanges import players
from mptj_trainer.ranks.faults import PeerAtFaultError, WrongResultError
from mptj_trainer.ranks.world import World
from mptj_trainer.step.feed import Feed, Share
from mptj_trainer.step.stepper import Stepper, StepResult
from mptj_trainer.step.suspects import explanation
from mptj_trainer.step.suspects.attempts import Attempt, compare
from mptj_trainer.step.suspects.rounding import Rounding
from mptj_trainer.step.suspects.stages import Stages, shifts
from mptj_trainer.step.suspects.step_reports import StepReports, report_name


@dataclass(frozen=True)
class Withheld:
    """A suspect step, with all that is needed to do it again."""

    step: int
    share: Share
    rate: float
    result: StepResult
    limits: tuple[float, float]
    buffers: dict[str, Tensor]
    """This rank's buffers before the step."""
    rewind: Callable[[dict[str, Tensor], Mesh], None]
    """Sets the given buffers, and the stretch and the dropout of the rank that is played."""


@dataclass(frozen=True)
class Judgement:
    result: StepResult
    verdict: str
    spike: bool
    """The result is finite, and above a limit."""
    left_out: bool
    fault: Exception | None
    """A rank errs every time. The step is not taken, and the round is to end with this."""


@dataclass(frozen=True)
class Replayer:
    """Replays suspect steps. All ranks make the same calls at the same steps."""

    world: World
    sharded: ShardedModel
    stepper: Stepper
    feed: Feed
    reports: StepReports
    measuring: Callable[[], AbstractContextManager[None]]
    compiled: bool
    skips_spikes: bool

    def judge(self, withheld: Withheld) -> Judgement:
        """Replay a step, apply it unless it is to be left out, and report what was behind it.

        Only an attempt on the step's own ranks is applied, since other ranks may round otherwise.
        """
        rounding = Rounding(self.sharded.mode, self._targets(withheld))
        attempts = [self._gather(withheld.result, shift=0)]
        moves = shifts(self.feed.mesh.layout, self.world.local_size)
        for shift, is_last in zip(moves, (False, True), strict=True):
            elsewhere, excess = self._on_other_ranks(withheld, shift)
            with self.measuring():
                withheld.rewind(withheld.buffers, self.feed.mesh)
                result = self._compute(withheld, withheld.share)
                attempts += [elsewhere, here := self._gather(result, shift=0)]
                found, totals = compare(attempts, rounding), here.totals.tolist()
                spike = math.isfinite(sum(totals)) and any(map(gt, totals, withheld.limits))
                left_out = spike and (self.skips_spikes or found.is_stray)
                again = not (found.confirmed or is_last)
                self.stepper.update(result, withheld.rate, left_out or found.is_broken or again)
            if found.confirmed:
                break
        self.world.confirm()  # A failed collective gives rubbish too, and that is no rank's fault.
        symptom = explanation.describe_symptom(attempts[0].totals, withheld.limits)
        outcome, cure = _outcome(here.totals, left_out=left_out, is_broken=found.is_broken)
        opening = f"Step {withheld.step} was {outcome}. It was replayed first, since {symptom}."
        if found.is_broken:
            message = f"{opening} {explanation.describe_replays(found)}"
            error = WrongResultError if found.culprit == self.world.rank else PeerAtFaultError
            return Judgement(result, "hardware", spike, left_out, error(message))
        rows = explanation.worst_rows(withheld.share.batch, here.rows, rounding.targets)
        verdict, worker = "unexplained", None
        if found.culprit is not None or found.healed:
            verdict, worker = "hardware", self._worker_of(found.culprit)
        elif found.repeats:
            verdict = explanation.verdict_on(here.totals, withheld.limits, rows)
        words = [opening, explanation.describe_replays(found)]
        if verdict == "hardware" and not (spike or here.totals.isinf().any()):
            rows, excess = [], None
        else:
            words.append(explanation.describe_findings(rows, excess))
            words.append(cure)
            words.append(f"Its rows are in {report_name(withheld.step)} in the output folder.")
        message = " ".join(filter(None, words))
        suspect = SuspectStep(step=withheld.step, verdict=verdict, message=message, worker=worker)
        self.reports.add(suspect, rows, excess.module if excess else None)
        self.world.channel.send(suspect=suspect)
        return Judgement(result, verdict, spike, left_out, None)

    def _on_other_ranks(self, withheld: Withheld, shift: int) -> tuple[Attempt, Excess | None]:
        """Compute the step with each share on another rank, whole, as FP8's scales span a pass."""
        ranges = ModuleRanges(self.sharded, compiled=self.compiled)
        owner = self.feed.mesh.shifted(shift)
        share = self.feed.share(withheld.share.batch, owner.batch).cut_to(withheld.share.plan)
        buffers = withheld.buffers.items()
        theirs = {name: self.world.hosts.gather(own.cpu())[owner.role] for name, own in buffers}
        withheld.rewind(theirs, owner)
        with ranges.watching():
            result = self._compute(withheld, share)
        self.stepper.update(result, withheld.rate, True)
        tables = self.world.hosts.gather(ranges.table(len(owner.batch.deal(share.batch))))
        return self._gather(result, shift), ranges.first_excess(tables)

    def _compute(self, withheld: Withheld, share: Share) -> StepResult:
        return self.stepper.compute(share, withheld.result.order, withheld.result.scale)

    def _gather(self, result: StepResult, shift: int) -> Attempt:
        """Return all ranks' figures, each in the place of the rank whose work that was."""

        layout = self.feed.mesh.layout
        ranks = players([layout.moved(rank, shift) for rank in range(layout.ranks)])

        def of_all_ranks(figures: Tensor) -> Tensor:
            by_rank = self.world.hosts.gather(figures.cpu()).double()
            return by_rank.nan_to_num(math.inf, math.inf, math.inf)[ranks]

        stretches = torch.unflatten(of_all_ranks(result.rows), 0, (layout.data, -1))
        losses, norms = stretches.unbind(-1)
        rows = torch.stack([losses.sum(1), torch.linalg.vector_norm(norms, dim=1)], -1)
        totals = result.figures().cpu().nan_to_num(math.inf, math.inf)
        stages = Stages(of_all_ranks(result.trace), ranks) if len(result.trace) else None
        return Attempt(totals, rows, shift, stages)

    def _targets(self, withheld: Withheld) -> Tensor:
        targets = self.world.hosts.gather((withheld.share.targets != IGNORED).sum(2).flatten())
        return targets[:: self.feed.mesh.layout.context]

    def _worker_of(self, rank: int | None) -> int | None:
        if rank is None:
            return 0 if self.world.size == self.world.local_size else None
        return rank // self.world.local_size


def _outcome(totals: Tensor, *, left_out: bool, is_broken: bool) -> tuple[str, str]:
    """Return what finally became of a step's update, and the setting that bears on that."""
    if is_broken:
        return "not applied", ""
    if totals.isinf().any():
        return "skipped", "If steps keep being skipped, see precision.fallback."
    if left_out:
        return "left out", ""
    return "applied", "To leave such steps out, set training.spikes to skip."
