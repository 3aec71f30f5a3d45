"""The recovery benchmark's arithmetic, on a run whose answers are known."""

from itertools import islice

import pytest

from benchmarks.recovery.faults import Kind, faults
from benchmarks.recovery.timeline import Mark, Timeline


def step(number, end, seconds=1, first=False):
    return Mark("step", end, step=number, seconds=seconds, size=2, first=first)


CRASH_AFTER_STEP_4_WITH_STEP_2_SAVED = Timeline(
    [
        Mark("told", 0),
        step(1, 3, first=True),
        *(step(number, number + 2) for number in (2, 3, 4)),
        Mark("decided", 6.25),
        Mark("ended", 6.5),
        Mark("told", 7),
        Mark("told", 8),
        Mark("loaded", 9),
        step(3, 12, seconds=3, first=True),
        step(4, 13),
        step(5, 14),
    ]
)


def test_a_pause_is_the_gap_less_a_step_and_its_stages_add_up():
    (pause,) = CRASH_AFTER_STEP_4_WITH_STEP_2_SAVED.pauses(6, 14)
    assert pause.seconds == 5
    spent = {name: seconds for name, seconds in pause.stages.items() if seconds}
    assert spent == {"ended": 0.5, "told": 1.5, "loaded": 1, "step": 2}


def test_goodput_counts_neither_steps_done_again_nor_warming_up():
    assert CRASH_AFTER_STEP_4_WITH_STEP_2_SAVED.goodput(14) == pytest.approx(5 / 14)


def test_a_seed_fixes_the_faults_and_each_scale_down_is_taken_back():
    series = list(islice(faults(3), 12))
    assert series == list(islice(faults(3), 12))
    kinds = [fault.kind for fault in series]
    assert [kinds.count(kind) for kind in Kind] == [3] * 4
    after = [kinds[index + 1] for index, kind in enumerate(kinds) if kind is Kind.SCALE_DOWN]
    assert after == [Kind.SCALE_UP] * 3
