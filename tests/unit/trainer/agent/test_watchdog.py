import pytest

from mptj_api.protocol.up import Activity
from mptj_api.spec import RecoverySpec
from mptj_trainer.agent.judging.watchdog import ScriptWatchdog, Watchdog
from mptj_trainer.ranks.channel import RankEvent


def first_stall(activity, *, works_until=0, beats_until=1000, answers=False, excused_until=0):
    """The second at which a rank's round is ended, and why."""
    watchdog = Watchdog(RecoverySpec(stall_timeout_seconds=10, startup_timeout_seconds=100), None)
    watchdog.hear(RankEvent(rank=0, activity=activity, worked=True))
    for second in range(1, 1000):
        watchdog.pass_time(1)
        if second <= beats_until:
            watchdog.hear(
                RankEvent(rank=0, worked=second <= works_until, excused=second <= excused_until)
            )
        if answers and watchdog.has_paused:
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
        (Activity.SAVING, {"excused_until": 500}, (600, False)),
        (Activity.COMPILING, {}, (100, False)),
        (Activity.SAVING, {"beats_until": 30}, (40, True)),
        (Activity.TRAINING, {"works_until": 5, "beats_until": 6}, (15, True)),
    ],
)
def test_only_work_or_a_wait_for_storage_keeps_a_round_alive(activity, options, expected):
    assert first_stall(activity, **options) == expected


def test_a_rank_without_heartbeats_that_answers_is_not_frozen():
    assert first_stall(Activity.TRAINING, beats_until=0, answers=True) == (10, False)


def stall_after(steps, pause, *, patient_until=0, beats=True, activity=Activity.TRAINING):
    """With the default timeouts: for how long a round may then do nothing, and if that is early."""
    watchdog = Watchdog(RecoverySpec(), patient_until)
    watchdog.hear(RankEvent(rank=0, activity=Activity.COMPILING, worked=True))
    watchdog.pass_time(200)
    watchdog.hear(RankEvent(rank=0, activity=Activity.TRAINING, worked=True))
    for step in range(1, steps + 1):
        watchdog.pass_time(pause if step == 2 else 0.1)
        watchdog.hear(RankEvent(rank=0, worked=True, step=step))
    watchdog.hear(RankEvent(rank=0, activity=activity, worked=True))
    for second in range(1, 2000):
        watchdog.pass_time(1)
        if beats:
            watchdog.hear(RankEvent(rank=0))
        if stall := watchdog.stall():
            return second, stall.early_at_step
    return None


@pytest.mark.parametrize(
    ("steps", "pause", "options", "expected"),
    [
        (20, 1, {}, (30, 20)),
        (20, 8, {}, (80, 20)),
        (20, 100, {}, (300, None)),
        (20, 8, {"beats": False}, (10, 20)),
        (5, 1, {}, (300, None)),
        (20, 1, {"patient_until": 21}, (300, None)),
        (20, 1, {"patient_until": None}, (300, None)),
        (20, 1, {"activity": Activity.SAVING}, (1800, None)),
    ],
)
def test_the_stall_timeout_follows_the_longest_pause(steps, pause, options, expected):
    assert stall_after(steps, pause, **options) == expected


@pytest.mark.parametrize(
    ("activities", "stalls_after"),
    [
        ([], 1800),
        (["running"], None),
        (["running", "training"], 300),
        (["running", "training", "exporting"], 1800),
        (["running", "training", "saving"], None),
    ],
)
def test_a_script_is_timed_until_it_runs_and_while_it_reports(activities, stalls_after):
    watchdog = ScriptWatchdog(RecoverySpec(), None)
    for activity in activities:
        watchdog.hear(RankEvent(rank=0, activity=activity, worked=True))

    def stalls_a_second_later(_):
        watchdog.pass_time(1)
        watchdog.hear(RankEvent(rank=0))
        return watchdog.stall()

    assert next(filter(stalls_a_second_later, range(1, 4000)), None) == stalls_after


def test_a_script_gets_the_whole_timeout_however_fast_its_steps_were():
    watchdog = ScriptWatchdog(RecoverySpec(), 0)  # A job's first roster has 0.
    for step in range(1, 100):
        watchdog.pass_time(0.1)
        watchdog.hear(RankEvent(rank=0, activity=Activity.TRAINING, step=step, worked=True))
    watchdog.pass_time(299)
    assert watchdog.stall() is None
    watchdog.pass_time(1)
    assert watchdog.stall().early_at_step is None


@pytest.mark.parametrize("activity", [Activity.TRAINING, Activity.COMPILING])
def test_a_pass_that_is_planned_to_be_long_gets_the_time_for_it(activity):
    watchdog = Watchdog(RecoverySpec(), None)
    watchdog.hear(RankEvent(rank=0, activity=activity, worked=True, pass_seconds=400))
    for seconds, is_stalled in ((3999, False), (1, True)):
        watchdog.pass_time(seconds)
        watchdog.hear(RankEvent(rank=0))
        assert bool(watchdog.stall()) == is_stalled
    assert "10 times the planned time of a pass" in watchdog.stall().message
