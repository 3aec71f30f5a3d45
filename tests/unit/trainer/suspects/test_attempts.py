"""Who is blamed, from the rows of several attempts at one step."""

import math

import pytest
import torch

from mptj_trainer.training.suspects.attempts import Attempt, culprit


def attempt(ranks, shift, errors=None, noise=0.0):
    """`errors` gives, for some ranks, the factor by which they get their first row's loss wrong."""
    rows = torch.arange(1, 1 + 4 * ranks, dtype=torch.float64).view(ranks, 2, 2) * (1 + noise)
    for rank, factor in (errors or {}).items():
        rows[(rank + shift) % ranks, 0, 0] *= factor
    return Attempt(rows.sum((0, 1)), rows, shift)


def test_the_rounding_of_kernels_blames_nobody():
    attempts = [attempt(3, 0), attempt(3, 1, noise=0.004), attempt(3, 0, noise=-0.004)]
    assert all(map(attempts[0].agrees_with, attempts))
    assert culprit(attempts) is None


def test_results_that_are_not_finite_agree_with_each_other_and_with_no_number():
    lost, same, fine = attempt(3, 0, {1: math.inf}), attempt(3, 1, {0: math.inf}), attempt(3, 1)
    assert (lost.agrees_with(same), lost.agrees_with(fine)) == (True, False)


@pytest.mark.parametrize("factor", [0.5, 2, math.inf])
@pytest.mark.parametrize("ranks", [1, 2, 3, 16])
def test_one_wrong_result_names_its_rank(ranks, factor):
    for rank in range(ranks):
        attempts = [attempt(ranks, 0, {rank: factor}), attempt(ranks, 1), attempt(ranks, 0)]
        assert culprit(attempts) == rank


@pytest.mark.parametrize("factor", [0, 0.5, 9, math.inf])
@pytest.mark.parametrize(("ranks", "shift"), [(3, 1), (16, 8), (24, 8)])
def test_a_rank_that_is_always_wrong_is_told_from_those_that_it_swaps_with(ranks, shift, factor):
    for rank in range(ranks):
        shifts = 0, shift, 0, shift + 1, 0
        assert culprit([attempt(ranks, by, {rank: factor}) for by in shifts]) == rank


@pytest.mark.parametrize(
    ("factor", "named"),
    [(0, None), (1e-4, None), (0.5, None), (1000, None), (1e30, 1), (math.inf, 1)],
)
def test_of_two_ranks_only_an_absurd_one_is_named_though_a_row_spikes(factor, named):
    attempts = [attempt(2, by, {1: factor}) for by in (0, 1, 0)]
    for each in attempts:
        each.rows[0, 0] *= 1000
    assert culprit(attempts) == named


def test_nobody_is_blamed_where_several_ranks_disagree_with_themselves():
    assert culprit([attempt(4, 0, {0: 9, 2: 9}), attempt(4, 1), attempt(4, 0)]) is None
    assert culprit([attempt(2, by, noise=turn) for turn, by in enumerate((0, 1, 0))]) is None
