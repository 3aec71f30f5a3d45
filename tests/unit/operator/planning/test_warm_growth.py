"""Healthy workers never stand still for a newcomer's imports."""

import pytest

from mptj_api import names
from mptj_operator.resources.parsing import parse_pod
from tests.unit.operator.world import training


def test_a_round_grows_only_once_the_new_worker_has_done_its_imports():
    world = training(3, workers=2)
    world.pulling = True
    world.edit(workers=3)
    world.settle()
    (new,) = (worker for worker in world.present() if worker not in world.members())
    new.set(importing=True)
    world.pulling = False
    status = world.train(5)
    assert new.pod.up
    assert (status.round, status.current.step, status.current.cause) == (1, 15, None)
    assert world.reason("FullSize") == "Growing"

    new.set(importing=False)
    status = world.train(3)
    assert (status.round, status.workers) == (2, 3)


@pytest.mark.parametrize("started", [False, True])
def test_the_startup_probe_tells_of_the_imports(started):
    (worker,) = training(1).members()
    (container,) = worker.body["spec"]["containers"]
    assert container["startupProbe"]["httpGet"]["path"] == names.WARM_PATH
    assigned = {"uid": "a", "resourceVersion": "1", "creationTimestamp": "2030-01-01T00:00:00Z"}
    trainer = {"name": names.CONTAINER, "state": {"running": {}}, "started": started}
    body = worker.body | {
        "metadata": worker.body["metadata"] | assigned,
        "status": {"containerStatuses": [trainer]},
    }
    assert parse_pod(body).importing is not started
