"""A kubelet that misses a roster costs seconds, and a worker that has heard is left alone."""

import pytest

from mptj_api import names
from mptj_api.protocol.up import Activity
from mptj_api.reasons import Reason
from mptj_operator.resources.merge import merge
from mptj_operator.resources.parsing import parse_pod
from mptj_operator.state.actions import WriteRoster
from tests.unit.operator.world import training


def writes_in(world, seconds):
    world.settle()
    world.actions.clear()
    world.wait(seconds)
    return [action.pod.name for action in world.actions if isinstance(action, WriteRoster)]


@pytest.mark.parametrize(("misses", "seconds"), [(1, 3), (2, 6), (3, 12), (5, 39)])
def test_a_missed_start(misses, seconds):
    world = training(2, workers=2)
    lead, other = world.members()
    other.misses = misses
    world.crash(lead)
    assert world.seconds_until(lambda: other.agent.report.round == 2) == seconds
    assert writes_in(world, 300) == []


def test_a_missed_stop():
    world = training(1)
    (worker,) = world.members()
    worker.misses = 1
    world.edit(suspend=True)
    assert world.seconds_until(lambda: worker.agent.roster.stop) == 3


def test_a_stop_that_a_follower_misses_before_it_trains():
    world = training(2, workers=2)
    lead, other = world.members()
    world.crash(lead)
    world.settle()
    assert (other.agent.report.round, other.agent.report.setup) == (2, None)
    other.misses = 1
    world.edit(suspend=True)
    assert world.seconds_until(lambda: other.agent.roster.stop) == 3


def test_a_missed_abort_costs_no_pod():
    world = training(2, workers=2)
    lead, other = world.members()
    other.misses = 1
    lead.agent.end(Reason.STALLED, world.time)
    assert world.seconds_until(lambda: world.status.round == 2) == 3
    assert world.members() == [lead, other]


def test_a_missed_dismissal_costs_no_log():
    world = training(2, workers=2)
    lead, other = world.members()
    other.misses = 1
    world.crash(lead, Reason.BAD_INPUT)
    assert world.seconds_until(lambda: not world.holding()) == 3
    assert world.present() == [lead, other]


def test_an_abort_is_repeated_to_a_worker_that_saves():
    world = training(2, workers=2)
    lead, other = world.members()
    other.misses, other.agent.report = 1, other.agent.report.but(activity=Activity.SAVING)
    lead.agent.end(Reason.STALLED, world.time)
    assert world.seconds_until(lambda: world.status.round == 2) == 3


@pytest.mark.parametrize(
    ("state", "count"), [("slow", 4), ("saving", 0), ("ended", 0), ("silent", 0)]
)
def test_a_stop_is_repeated_only_to_a_lead_that_may_not_have_heard(state, count):
    world = training(3, workers=3)
    lead = world.members()[0]
    world.edit(suspend=True)
    world.settle()
    if state == "saving":
        lead.agent.report = lead.agent.report.but(activity=Activity.SAVING)
    elif state == "ended":
        lead.agent.end(Reason.STOPPED, world.time)
    lead.agent.frozen = state == "silent"
    assert writes_in(world, 30) == [lead.pod.name] * count


@pytest.mark.parametrize(
    ("text", "is_written"), [("9999-01-01T00:00:00.000+00:00", True), ("soon", False), ("", False)]
)
def test_a_time_that_the_operator_did_not_write_stops_no_pass(text, is_written):
    world = training(1)
    (worker,) = world.members()
    worker.misses = 1
    world.edit(suspend=True)
    world.settle()
    known = {"uid": "any", "resourceVersion": "1", "creationTimestamp": world.now.isoformat()}
    metadata = known | {"annotations": {names.ROSTER_TIME_ANNOTATION: text}}
    worker.set(roster_time=parse_pod(merge(worker.body, {"metadata": metadata})).roster_time)
    world.settle()
    assert worker.agent.roster.stop == is_written
