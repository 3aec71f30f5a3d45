"""A seeded sweep of `Replayer.judge` over healthy ranks whose kernels round differently.

The ranks' passes are simulated. `tests/trainer/training/test_suspects.py` has real ranks.
"""

from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from mptj_api.sizing.layout import Layout
from mptj_trainer.step.suspects.attempts import Attempt
from mptj_trainer.step.suspects.replay import Replayer
from tests.trainer.training.noise import LOSS_NOISE, norm_noise

ROWS, TRIALS = 4, 20
GRID = [(mode, targets) for mode in ("bf16", "fp8") for targets in (1, 7, 64, 256)]


class Step:
    """A spike. Some ranks, at least one and never all, run another kernel than the rest."""

    def __init__(self, mode, targets, ranks, seed):
        random, shape = np.random.default_rng(seed), (ranks, ROWS)
        self.targets = torch.full(shape, targets)
        losses = random.gamma(targets, 1.4, shape)
        norms = random.lognormal(0, 1, shape) * targets**0.5
        norms[0, 0] *= 30
        other_losses = losses + random.normal(0, LOSS_NOISE[mode] * targets**0.5, shape)
        other_norms = norms * random.lognormal(0, norm_noise(mode, targets), shape)
        by_kernel = [np.stack(each, -1) for each in ((losses, norms), (other_losses, other_norms))]
        self.by_kernel = torch.tensor(np.stack(by_kernel)).abs()
        self.kernels = torch.tensor(random.permutation(ranks) < random.integers(1, ranks)).long()
        self.flips = {}
        """The rank whose first row is far too large, by the attempt's turn."""
        self.turn = 0

    def attempt(self, shift):
        ranks = len(self.kernels)
        rows = self.by_kernel[self.kernels.roll(shift), torch.arange(ranks)]
        if self.turn in self.flips:
            rows[(self.flips[self.turn] + shift) % ranks, 0] *= 2.0**64
        self.turn += 1
        totals = torch.stack([rows[..., 0].sum() / self.targets.sum(), rows[..., 1].norm()])
        return Attempt(totals, rows, shift)


def judged(mode, step):
    """Whether hardware is blamed, which worker, whether the step is applied and the round ends."""

    class Simulated(Replayer):
        _compute = staticmethod(lambda *_: None)
        _targets = staticmethod(lambda _: step.targets)
        _gather = staticmethod(lambda _, shift: step.attempt(shift))
        _on_other_ranks = staticmethod(lambda _, shift: (step.attempt(shift), None))

    ranks, stepper, reports = len(step.kernels), mock.Mock(), mock.Mock()
    replayer = Simulated(
        world=mock.Mock(rank=0, size=ranks, local_size=1),
        sharded=SimpleNamespace(mode=mode),
        stepper=stepper,
        feed=SimpleNamespace(mesh=SimpleNamespace(layout=Layout(1, ranks))),
        reports=reports,
        measuring=nullcontext,
        compiled=True,
        skips_spikes=False,
    )
    share = SimpleNamespace(batch=np.arange(ranks * ROWS))
    judgement = replayer.judge(mock.Mock(step=9, limits=(0.0, 0.0), share=share))
    worker = reports.add.call_args.args[0].worker if reports.add.called else None
    applied = [not call.args[2] for call in stepper.update.call_args_list].count(True) == 1
    return judgement.verdict == "hardware", worker, applied, judgement.fault is not None


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize(("mode", "targets"), GRID)
def test_rounding_blames_no_node_and_drops_no_step(mode, targets, ranks):
    steps = [Step(mode, targets, ranks, seed) for seed in range(TRIALS)]
    assert Counter(judged(mode, step) for step in steps) == {(False, None, True, False): TRIALS}


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize(("mode", "targets"), GRID)
def test_rounding_hides_no_flipped_bit(mode, targets, ranks):
    for rank in range(ranks):
        once, always = (Step(mode, targets, ranks, seed=rank) for _ in range(2))
        once.flips, always.flips = {0: rank}, dict.fromkeys(range(5), rank)
        assert judged(mode, once) == (True, rank, True, False)
        assert judged(mode, always) == (True, None, False, True)
