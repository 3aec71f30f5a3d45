"""What is a spike, on the device and on the host."""

import math
import random

import pytest
import torch

from mptj_trainer.numerics.spikes import WINDOW_STEPS, Recent
from mptj_trainer.step.suspects.gate import Gate


def usual(steps):
    draw = random.Random(0)
    return [(draw.gauss(3, 0.1), draw.gauss(1, 0.3)) for _ in range(steps)]


def spikes_in(steps):
    recent, found = Recent(), []
    for number, figures in enumerate(steps):
        spike = any(value > limit for value, limit in zip(figures, recent.limits(), strict=True))
        recent = recent.after(*figures, spike=spike)
        found += [number] * spike
    assert len(recent.steps) == min(len(steps), WINDOW_STEPS)
    return found


def withheld(steps, read_after=0, forgives_overflow=False):
    recent, gate = Recent(), Gate(torch.device("cpu"))
    for figures in steps[:read_after]:
        recent = recent.after(*figures, spike=False)
    gate.open(Recent.model_validate_json(recent.to_json()))
    found = [
        number
        for number, figures in enumerate(torch.tensor(steps)[read_after:], read_after)
        if gate.withholds(figures.double(), forgives_overflow=forgives_overflow)
    ]
    assert gate.is_known_shut == bool(found)
    return found


@pytest.mark.parametrize("read_after", [0, 5, 150, 200])
@pytest.mark.parametrize("figures", [(3.8, 1), (3, 3.2), (math.nan, 1), (3, math.inf)])
def test_a_suspect_step_and_all_behind_it_are_withheld_whenever_the_host_read(read_after, figures):
    assert withheld([*usual(200), figures, *usual(2)], read_after) == [200, 201, 202]
    assert withheld([*usual(200), (3.4, 2.4)], read_after) == []


def test_an_overflow_is_forgiven_but_not_a_loss_that_is_not_finite():
    assert withheld([*usual(30), (3, math.nan)], forgives_overflow=True) == []
    assert withheld([*usual(30), (math.inf, 1)], forgives_overflow=True) == [30]


def test_the_first_steps_have_a_wide_limit():
    assert withheld([(math.inf, 1)]) == [0]
    assert withheld([(5, 1), (6, 9), (5, 100)]) == [2]


def test_a_huge_spike_does_not_hide_the_next():
    assert spikes_in([*usual(200), (1e9, 1), *usual(3), (4, 1)]) == [200, 204]


def test_a_lasting_rise_is_soon_the_usual():
    assert spikes_in([*usual(200), *[(loss + 50, 1) for loss, _ in usual(99)]]) == [
        *range(200, 205)
    ]


def test_a_flat_curve_makes_no_spike_of_a_ripple():
    assert spikes_in([(1, 1)] * 50 + [(1.04, 1.9)]) == []
