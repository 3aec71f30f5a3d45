"""A round's layout in status, and the sizes of a job whose spec sets a width."""

import pytest

from mptj_api.protocol.down import Assignment
from mptj_api.protocol.figures import Widths
from mptj_api.reasons import Reason
from tests.unit.operator.world import make_job, training

PAIRS = {"sharding": {"contextParallel": 2}}


def pairs(data):
    return Widths(data=data, context=2, expert=1)


def test_status_has_the_layout_of_each_round_that_became_ready():
    world = training(4, workers=2, **PAIRS)
    assert world.status.layout == pairs(1)
    world.edit(workers=4)
    world.train(10)
    status = world.status
    assert (status.round, status.current.setup, status.layout) == (2, None, None)
    world.crash(world.members()[0], Reason.CRASHED)
    world.settle()
    world.wait(60)
    status = world.train(10)
    assert [ended.layout for ended in status.rounds] == [pairs(1), None]
    assert status.layout == pairs(2)


def test_a_scale_up_that_finds_part_of_its_room_starts_no_round_that_a_width_does_not_divide():
    world = training(3, workers=2, **PAIRS)
    warm = {worker.pod.name for worker in world.members()}
    world.edit(workers=4)
    assert world.train(10).workers == 2
    world.crash(world.members()[0])
    world.settle()
    status = world.train(10)
    assert (status.round, status.layout) == (2, pairs(1))
    assert {worker.pod.name for worker in world.members()} == warm
    world.add_nodes(1)
    world.wait(3600)
    world.train(10)
    assert world.train(10).layout == pairs(2)


def test_a_job_that_loses_a_worker_in_a_scale_up_goes_on_at_a_size_that_the_width_divides():
    world = training(6, workers=2, **PAIRS)
    world.edit(workers=8)
    world.train(10)
    world.cut_off(world.members()[0].pod.node)
    world.notice_dead_nodes()
    world.seconds_until(lambda: world.status.round == 2)
    assert world.train(10).layout == pairs(2)


def test_a_job_with_a_width_across_workers_waits_for_a_lost_worker():
    world = training(4, workers=4, **PAIRS)
    world.cut_off(world.members()[0].pod.node)
    world.notice_dead_nodes()
    world.settle()
    assert (world.wait(1800).round, world.status.workers) == (1, 0)


def test_an_elastic_job_with_a_width_within_a_worker_may_have_any_size():
    world = training(3, workers=4, minWorkers=1, gpusPerWorker=2, **PAIRS)
    assert world.status.layout == pairs(3)


@pytest.mark.parametrize("width", ["contextParallel", "expertParallel"])
def test_a_worker_accepts_a_width_that_spans_workers_whatever_the_jobs_size(width):
    def assignment(workers):
        spec = make_job(workers=workers, gpusPerWorker=8, sharding={width: 16}).spec
        return Assignment.of(spec, name="a", namespace="a", uid="a", device="cuda")

    assert assignment(2).job_spec().sharding.rank_multiple == 16
    assert assignment(2) == assignment(6)
