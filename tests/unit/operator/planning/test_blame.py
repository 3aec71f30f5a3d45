"""Which nodes a fault is held against, and for how long."""

import itertools

import pytest

from mptj_api.reasons import Reason
from mptj_operator.planning.nodes import marks
from tests.unit.operator.world import training


def pod_names(world):
    return {worker.pod.name for worker in world.members()}


def test_an_outage_of_the_whole_network_replaces_no_pod_and_blames_no_node():
    world = training(8, workers=8)
    before = pod_names(world)
    for outage in (1, 2):
        world.run.broken_links = set(map(frozenset, itertools.combinations(world.nodes, 2)))
        world.partitioned = True
        world.settle(), world.wait(20), world.train(), world.wait(5)
        world.run.broken_links, world.partitioned = set(), False
        world.seconds_until(lambda outage=outage: world.status.round > outage)
        ledger = world.train(20).recovery
        assert (ledger.avoided_nodes, ledger.broken_link_nodes, ledger.bans) == ([], [], [])
    assert pod_names(world) == before


@pytest.mark.parametrize(("lost", "avoided"), [(2, 2), (3, 0)])
def test_lost_nodes_are_avoided_unless_most_are_lost_at_once(lost, avoided):
    world = training(8, workers=4)
    for worker in world.members()[:lost]:
        world.reboot(worker.pod.node)
    world.seconds_until(lambda: world.status.round > 1)
    assert len(world.status.recovery.avoided_nodes) == avoided


def test_a_mark_against_a_node_ends_some_hours_after_its_last_fault():
    world = training(4, workers=2)
    node = world.members()[1].pod.node
    for _ in range(2):
        world.crash(next(each for each in world.members() if each.pod.node == node))
        world.settle(), world.train(20), world.wait(marks.SECONDS * 0.75)
    assert world.status.recovery.avoided_nodes == [node]
    ledger = world.wait(marks.SECONDS / 2).recovery
    assert (ledger.avoided_nodes, ledger.failed_first_nodes, ledger.marked_until) == ([], [], {})


def replacements_hang(world, most_nodes, evicted=1):
    """On the first so many nodes that get one. Returns those nodes."""
    bad, tend = set(), world.tend

    def kubelet(worker):
        is_new = worker.pod.node and not worker.agent and not worker.pod.deleting
        if is_new and len(bad) < most_nodes:
            bad.add(worker.pod.node)
        if not (is_new and worker.pod.node in bad):
            tend(worker)

    for member in world.members()[-evicted:]:
        world.delete(member, "EvictionByEvictionAPI")
    world.tend = kubelet
    world.train(2)
    return bad


@pytest.mark.parametrize("least", [None, 1])
def test_a_replacement_that_is_stuck_on_its_node_is_tried_elsewhere(least):
    world = training(8, workers=2, minWorkers=least)
    bad = replacements_hang(world, 1)
    for _ in range(2):
        world.train(), world.wait(1200)
    assert (world.status.phase, world.status.workers) == ("Running", 2)
    assert bad.isdisjoint(worker.pod.node for worker in world.members())
    assert sum(event.reason == "PodStuck" for event in world.events) == 1


def test_two_spares_that_are_stuck_beside_six_workers_are_tried_elsewhere():
    world = training(12, workers=8, minWorkers=4)
    bad = replacements_hang(world, 2, evicted=2)
    for _ in range(2):
        world.train(), world.wait(1200)
    assert world.status.workers == 8
    assert {ban.node for ban in world.status.recovery.bans} == bad


def test_replacements_that_are_stuck_everywhere_fail_the_job():
    world = training(8, workers=2)
    replacements_hang(world, 8)
    world.wait(5 * 1800)
    assert world.reason("Failed") == "StartupTimeout"
    assert sum(event.reason == "PodStuck" for event in world.events) == 3


def test_a_full_tmp_replaces_that_pod_and_counts():
    world = training(4, workers=2)
    stays, full = world.members()
    world.crash(full, Reason.STORAGE_FULL)
    full.agent.report = full.agent.report.but(ending=full.agent.report.ending.but(own_disk=True))
    world.seconds_until(lambda: world.status.round > 1)
    assert stays.pod.name in pod_names(world)
    assert full.pod.name not in pod_names(world)
    ledger = world.status.recovery
    assert (ledger.failures, ledger.avoided_nodes) == (1, [full.pod.node])
