import itertools

import pytest

from mptj_trainer.output.snapshots.pace import BUDGET, Pace


def play(step_seconds, costs, seconds, steps=3000):
    """The steps at which a snapshot begins, and how often the ranks had to ask."""
    pace, costs = Pace(), iter(costs)
    taken, asked, ask_at, ends_at = [], 0, 0, None
    for step in range(1, steps):
        if step < ask_at:
            continue
        now, asked = step * step_seconds, asked + 1
        if ends_at is not None and now >= ends_at:
            pace.finish(next(costs), seconds)
            ends_at = None
        wait = pace.steps_to_wait(step, now, busy=ends_at is not None)
        ask_at = step + wait
        if not wait:
            pace.begin(now)
            taken.append(step)
            ends_at = now + seconds
    return taken, asked


@pytest.mark.parametrize(
    ("step_seconds", "cost", "seconds", "interval"),
    [(1, 0.01, 0.1, 1), (1, 0.1, 0.1, 7), (0.01, 0.01, 0.02, 67), (1, 0, 9.9, 20)],
)
def test_the_interval_follows_the_cost_and_the_time_under_way(
    step_seconds, cost, seconds, interval
):
    taken, asked = play(step_seconds, itertools.repeat(cost), seconds)
    assert {later - step for step, later in itertools.pairwise(taken)} == {interval}
    assert cost / (interval * step_seconds) <= BUDGET
    assert asked <= 8 * len(taken)


def test_one_costly_snapshot_does_not_hold_up_the_next():
    taken, _ = play(1, itertools.chain([0.01] * 3, [5], itertools.repeat(0.01)), 0.1, steps=10)
    assert taken == list(range(1, 10))


def test_a_cost_that_is_paid_once_holds_up_no_snapshot():
    taken, _ = play(1, itertools.chain([None, None], itertools.repeat(0.1)), 0.1, steps=20)
    assert taken == [1, 2, 3, 10, 17]


def test_the_pace_knows_how_many_steps_a_snapshot_outlasts():
    pace = Pace()
    pace.steps_to_wait(1, 100, busy=False)
    assert pace.steps_under_way == 0
    pace.begin(100)
    pace.finish(0, seconds=15)
    pace.steps_to_wait(4, 118, busy=False)
    assert pace.steps_under_way == 2
