"""Who is blamed, from the rows of several attempts at one step."""

import math

import pytest
import torch

from mptj_api.sizing.layout import Layout
from mptj_trainer.step.suspects.attempts import Attempt, compare
from mptj_trainer.step.suspects.rounding import Rounding
from mptj_trainer.step.suspects.stages import shifts

TWO_REPLAYS = (0, 1, 0, 2, 0)
"""The shifts of the attempts at a step that the first replay does not settle."""


def attempt(ranks, shift, errors=None, noise=0.0):
    """`errors` gives, for some ranks, the factor by which they get their first row's loss wrong."""
    rows = torch.arange(1, 1 + 4 * ranks, dtype=torch.float64).view(ranks, 2, 2) * (1 + noise)
    rows[..., 0] += 100
    for rank, factor in (errors or {}).items():
        rows[(rank + shift) % ranks, 0, 0] *= factor
    return Attempt(rows.mean((0, 1)) / 32, rows, shift)


def compared(attempts):
    return compare(attempts, Rounding("bf16", torch.full(attempts[0].rows.shape[:2], 32)))


def culprit(attempts):
    return compared(attempts).culprit


def test_the_rounding_of_kernels_blames_nobody():
    found = compared([attempt(3, 0), attempt(3, 1, noise=0.004), attempt(3, 0, noise=-0.004)])
    assert (found.confirmed, found.repeats, found.culprit) == (True, True, None)


def test_results_that_are_not_finite_agree_with_each_other_and_with_no_number():
    lost, same, fine = attempt(3, 0, {1: math.inf}), attempt(3, 1, {0: math.inf}), attempt(3, 1)
    assert [compared([lost, other, lost]).confirmed for other in (same, fine)] == [True, False]


@pytest.mark.parametrize("factor", [0.5, 0.9, 2, math.inf])
@pytest.mark.parametrize("ranks", [1, 2, 3, 16])
def test_one_wrong_result_names_its_rank(ranks, factor):
    for rank in range(ranks):
        found = compared([attempt(ranks, 0, {rank: factor}), attempt(ranks, 1), attempt(ranks, 0)])
        assert (found.culprit, found.healed, found.is_broken) == (rank, True, False)


@pytest.mark.parametrize(
    ("factor", "is_gross"), [(0, True), (0.8, False), (1.2, False), (9, True), (math.inf, True)]
)
@pytest.mark.parametrize(("ranks", "shift"), [(3, 1), (16, 8), (24, 8)])
def test_a_rank_that_is_always_wrong_is_named_and_is_broken_only_if_grossly_wrong(
    ranks, shift, factor, is_gross
):
    for rank in range(ranks):
        moves = 0, shift, 0, shift + 1, 0
        found = compared([attempt(ranks, by, {rank: factor}) for by in moves])
        assert (found.culprit, found.is_broken) == (rank, is_gross)


@pytest.mark.parametrize(("factor", "named"), [(1.3, None), (9, 0), (math.inf, 0)])
def test_one_row_that_amplifies_rounding_never_makes_a_rank_broken(factor, named):
    attempts = [attempt(3, by, {0: 1 if by else factor}) for by in TWO_REPLAYS]
    found = compared(attempts)
    assert (found.culprit, found.is_broken, found.is_stray) == (named, False, False)


@pytest.mark.parametrize(("turn", "is_broken"), [(0, False), (4, True)])
def test_a_row_that_amplifies_rounding_hides_no_gross_error(turn, is_broken):
    attempts = [attempt(3, by, {0: 1 if by else 1.3}) for by in TWO_REPLAYS]
    attempts[turn].rows[1, 0] *= 1000
    found = compared(attempts)
    assert (found.culprit, found.is_broken) == (1, is_broken)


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


@pytest.mark.parametrize(("growth", "is_stray"), [(1.3, False), (9, True)])
def test_a_lone_rank_that_never_repeats_itself_is_not_blamed(growth, is_stray):
    found = compared([attempt(1, by, {0: growth**turn}) for turn, by in enumerate(TWO_REPLAYS)])
    assert (found.confirmed, found.culprit, found.is_stray) == (False, None, is_stray)


@pytest.mark.parametrize(
    ("ranks", "widths", "moves"),
    [(16, (1, 1), (8, 9)), (16, (2, 8), (8, 9)), (48, (3, 8), (24, 24)), (24, (3, 8), (0, 0))],
)
def test_replays_get_two_partners_unless_the_widths_do_not_nest(ranks, widths, moves):
    assert shifts(Layout(1, ranks, *widths), local_size=8) == moves
