import pytest

from mptj_api.protocol import Activity
from mptj_api.spec import RecoverySpec
from mptj_trainer.agent.watchdog import Watchdog
from mptj_trainer.ranks.channel import RankEvent


def first_stall(activity, *, works_until=0, beats_until=1000, answers=False):
    """The second at which a rank's round is ended, and why."""
    watchdog = Watchdog(RecoverySpec(stall_timeout_seconds=10, startup_timeout_seconds=100))
    watchdog.hear(RankEvent(rank=0, activity=activity, worked=True))
    for second in range(1, 1000):
        watchdog.pass_time(1)
        if second <= beats_until:
            watchdog.hear(RankEvent(rank=0, worked=second <= works_until))
        if answers and watchdog.stall_suspected:
            watchdog.hear_answer(0)
        if stall := watchdog.stall():
            return second, stall.frozen
    return None


@pytest.mark.parametrize(
    ("activity", "options", "expected"),
    [
        (Activity.TRAINING, {}, (10, False)),
        (Activity.EVALUATING, {"works_until": 500}, (510, False)),
        (Activity.TRAINING, {"works_until": 1000}, None),
        (Activity.COMPILING, {}, (100, False)),
        (Activity.SAVING, {"beats_until": 30}, (40, True)),
        (Activity.TRAINING, {"works_until": 5, "beats_until": 6}, (15, True)),
    ],
)
def test_only_work_keeps_a_round_alive(activity, options, expected):
    assert first_stall(activity, **options) == expected


def test_a_rank_without_heartbeats_that_answers_is_not_frozen():
    assert first_stall(Activity.TRAINING, beats_until=0, answers=True) == (10, False)
