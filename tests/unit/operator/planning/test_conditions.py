"""Conditions are typed, and are written for users: no decision is read back from them."""

from dataclasses import replace

import pytest

from mptj_api.status import JobStatus
from mptj_api.status.conditions import ConditionReason, ConditionType
from tests.unit.operator.planning.test_stragglers import go_on, slowed, told
from tests.unit.operator.world import START, training


def store(world, *added, **fields):
    """Change the status as it is stored, and read it back."""
    stored = world.status.to_dict() | fields
    since = {"status": "False", "lastTransitionTime": START.isoformat()}
    stored["conditions"] = [*stored["conditions"], *(each | since for each in added)]
    world.job = replace(world.job, status=JobStatus.model_validate(stored))


def test_a_retired_condition_opens_as_text_and_is_then_dropped():
    world = training(1)
    store(world, {"type": "Understood", "reason": "UnknownFields"})
    running, *_, retired = world.status.conditions
    assert running.type is ConditionType.RUNNING
    assert running.reason is ConditionReason.TRAINING
    assert (retired.to_dict()["type"], retired.reason) == ("Understood", "UnknownFields")
    assert (world.settle().round, world.reason("Understood")) == (1, None)


def test_an_outage_is_remembered_without_its_condition():
    world = training(2, workers=2)
    world.run.storage_away_since = world.time
    world.train()
    store(world, conditions=[])
    world.contacts.clear()
    world.edit(workers=1)
    assert world.reconcile().status.current.cause is None


@pytest.mark.parametrize("is_over", [True, False])
def test_an_outage_that_the_last_release_kept_only_in_its_condition_is_followed(is_over):
    world = training(1)
    world.run.storage_away_since = world.time
    current = world.train().current.to_dict()
    del current["storageOutage"]
    store(world, current=current)
    world.run.storage_away_since = None if is_over else world.time
    assert (world.train().current.storage_outage is None) == is_over
    assert world.reason("StorageAvailable") == ("Answering" if is_over else "StorageUnavailable")


def test_the_response_to_a_straggler_is_remembered_without_its_condition():
    world = slowed(training={"steps": 25})
    status = world.status
    world.job = replace(world.job, status=status.but(current=status.current.but(startup_seconds=5)))
    go_on(world)
    assert world.reason("EvenPace") == "DoesNotPay"
    store(world, conditions=[])
    world.contacts.clear()
    world.reconcile()
    assert (world.train().current.cause, len(told(world)), len(world.workers)) == (None, 1, 2)
