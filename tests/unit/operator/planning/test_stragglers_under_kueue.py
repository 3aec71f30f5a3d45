"""A group has one size, so a successor queues beside it, or else the straggler goes first."""

from datetime import timedelta

import pytest

from mptj_api.reasons import Reason
from mptj_api.recovery.ledger import Ban
from mptj_api.status import Phase
from mptj_operator.planning.gang.outsiders import JOIN_SECONDS
from mptj_operator.resources.schedulers.kueue import GROUP_NAME_LABEL
from mptj_operator.state.actions import DeleteGroup, PatchPod
from mptj_operator.state.observation import Admission, BadNode, Rival
from tests.unit.operator.planning.test_gang_schedulers import under_kueue
from tests.unit.operator.planning.test_stragglers import LOOKS, go_on, nodes_of, remember, told
from tests.unit.operator.world import START


def queued_successor(world=None):
    world = world or under_kueue()
    world.run.slowdowns["n0"] = 2
    go_on(world)
    successor = world.present()[-1]
    assert (successor.pod.serial, successor.pod.gang_scheduler) == (world.status.successor, None)
    return world, successor


def handed_over():
    """The straggler's pod has yet to end."""
    world, successor = queued_successor()
    slow, _ = world.members()
    successor.set(gated=False)
    world.settle()
    world.run.tick(world.time)
    for worker in world.members():
        world.poll(worker)
    world.reconcile()
    slow.agent.frozen = True
    assert successor in world.members()
    return world, slow, successor


def joined():
    world, slow, successor = handed_over()
    world.kill(slow)
    world.train()
    successor.set(gang_scheduler="kueue")
    return world, successor


def joins(world):
    patches = (each for each in world.actions if isinstance(each, PatchPod))
    return [
        each for each in patches if GROUP_NAME_LABEL in each.patch["metadata"].get("labels", ())
    ]


def given_up(world):
    return {each for each in world.actions if isinstance(each, DeleteGroup)}


def own_group(worker):
    return DeleteGroup("kueue", worker.pod.name, worker.pod.uid)


def test_the_successor_joins_only_once_the_straggler_has_ended_and_with_the_groups_size():
    world, slow, successor = handed_over()
    world.edit(workers=3)
    status = world.train()
    assert (status.rounds[0].steps_lost, nodes_of(world), joins(world)) == (0, ["n1", "n2"], [])
    world.kill(slow)
    world.settle()
    marks = joins(world)[0].patch["metadata"]
    assert {each.pod.name for each in joins(world)} == {successor.pod.name}
    assert [*marks["labels"].values(), *marks["annotations"].values()] == [successor.pod.group, "2"]


def test_a_straggler_on_a_lost_node_does_not_keep_its_successor_out():
    world, slow, _ = handed_over()
    world.cut_off(slow.pod.node)
    world.notice_dead_nodes()
    world.train()
    assert joins(world)


def test_its_own_admission_is_given_up_only_once_kueue_counts_it_in_the_group():
    world, successor = joined()
    world.admission = Admission(successor.pod.group, reserved=True)
    assert (world.train().outsider, given_up(world)) == (successor.pod.serial, set())
    world.admission = world.admission._replace(pods=frozenset({successor.pod.uid}))
    world.protecting_groups = True
    assert world.train().outsider is None
    world.actions.clear()
    world.protecting_groups = False
    status = world.train()
    assert (given_up(world), status.given_up, status.round) == ({own_group(successor)}, None, 2)


def test_a_job_that_ends_before_that_frees_the_successors_own_too():
    world, successor = joined()
    world.crash(successor, Reason.BAD_INPUT)
    assert (world.settle().phase, given_up(world)) == (Phase.FAILED, {own_group(successor)})


def test_a_successor_that_has_not_joined_is_not_kept_while_the_group_waits():
    world, slow, successor = handed_over()
    group, (other, _) = world.status.placement.group, world.members()
    world.train()
    world.delete(other, "PreemptionByScheduler")
    world.train()
    world.kill(slow)
    status = world.train()
    assert (successor.pod.gone, status.outsider, status.placement.group) == (True, None, group)
    assert [each.pod.gang_scheduler for each in world.present()] == ["kueue"] * 2


def test_a_warm_successor_stands_in_for_a_worker_that_dies():
    world, successor = queued_successor()
    successor.set(gated=False, importing=True)
    world.settle()
    world.kill(world.members()[1])
    world.train()
    assert (nodes_of(world), len(world.workers)) == (["n0", "n2"], 3)
    assert joins(world)


def test_the_next_straggler_waits_until_the_last_successor_has_joined():
    world, _ = joined()
    world.add_nodes(1).run.slowdowns["n1"] = 2
    go_on(world, 2 * LOOKS)
    assert "until the last successor has joined" in told(world)[-1]
    assert len(world.workers) == 3


def test_with_no_quota_the_straggler_goes_first_and_the_job_keeps_its_admission():
    world, successor = queued_successor()
    group, (slow, other) = world.status.placement.group, world.members()
    assert world.seconds_until(lambda: world.status.current.stop) == world.config.timing.placement
    status = world.train()
    assert (status.rounds[0].reason, status.rounds[0].steps_lost) == ("Straggler", 0)
    kept, new = world.present()
    assert (kept, slow.pod.gone, successor.pod.gone) == (other, True, True)
    assert (new.pod.gang_scheduler, status.placement.group) == ("kueue", group)
    new.set(gated=False)
    world.train()
    assert nodes_of(world) == ["n1", "n2"]


def test_a_successor_for_which_kueue_makes_room_is_waited_for():
    world, successor = queued_successor()
    world.admission = Admission(successor.pod.name, under_way=True)
    world.settle()
    assert world.wait(600).current.cause is None
    successor.set(gated=False, ungated_at=world.now)
    world.reconcile()
    assert world.status.successor == successor.pod.serial


def test_a_successor_that_gets_another_flavor_is_no_better_than_none():
    world, successor = queued_successor()
    successor.set(gated=False, node_selector={"spot": "true"})
    world.reconcile()
    assert world.train().rounds[0].reason == "Straggler"
    assert (successor.pod.gone, world.present()[-1].pod.gang_scheduler) == (True, "kueue")


def test_a_new_operator_hears_the_workers_before_it_decides_to_go_first():
    world, _ = queued_successor()
    world.now += timedelta(minutes=1)
    world.contacts.clear()
    assert not world.reconcile().actions
    assert world.settle().current.stop


def test_a_successor_that_cannot_join_stays_while_storage_is_away():
    world, slow, successor = handed_over()
    world.kill(slow)
    world.train()
    world.run.storage_away_since = world.time
    world.train()
    world.wait(2 * JOIN_SECONDS)
    assert (world.settle().current.cause, successor.pod.deleting) == (None, False)


def test_a_successor_of_another_flavor_stands_in_for_nobody():
    world, successor = queued_successor()
    world.kill(world.members()[1])
    world.reconcile()
    successor.set(gated=False, node_selector={"spot": "true"}, node="n2", placed_at=world.now)
    world.tend(successor)
    world.train()
    assert (successor.pod.gone, joins(world)) == (True, [])


def test_a_poll_that_fails_just_then_does_not_put_off_going_first():
    world, _ = queued_successor()
    world.wait(world.config.timing.placement - 1)
    world.partitioned = True
    world.settle()
    world.wait(2)
    world.partitioned = False
    assert world.settle().current.stop


def test_no_successor_is_kept_queued_for_workers_that_do_not_answer():
    world, successor = queued_successor()
    world.partitioned = True
    assert world.seconds_until(lambda: successor.pod.gone) == world.config.timing.placement


def test_a_successor_that_cannot_join_is_replaced_with_no_step_lost():
    world, slow, successor = handed_over()
    world.kill(slow)
    group = world.train().placement.group
    assert world.seconds_until(lambda: successor.pod.deleting) == pytest.approx(JOIN_SECONDS, abs=1)
    assert "could not join its group" in told(world)[-1]
    status = world.train()
    assert (status.rounds[-1].steps_lost, status.recovery.failures) == (0, 0)
    assert {(each.pod.gang_scheduler, each.pod.group) for each in world.present()} == {
        ("kueue", group)
    }


def test_a_successor_with_quota_and_no_room_shows_that_a_pause_would_be_useless():
    world, successor = queued_successor()
    world.tend = lambda _: None
    successor.set(gated=False, unschedulable="Insufficient nvidia.com/gpu.")
    world.seconds_until(lambda: world.reason("EvenPace") == "NoSuccessor")
    assert (world.status.current.cause, successor.pod.gone) == (None, True)


def test_going_first_must_pay_for_a_longer_pause():
    world = under_kueue()
    world.run.last_step = 2600  # It loses 233 s, against a pause of 120 s.
    _, successor = queued_successor(world)
    world.admission = Admission(successor.pod.name, "insufficient quota")
    world.seconds_until(lambda: world.reason("EvenPace") == "NoSuccessor")
    assert (world.status.current.cause, "insufficient quota" in told(world)[-1]) == (None, True)


def test_with_nowhere_to_go_a_straggler_stays_and_no_quota_is_asked_for():
    world = under_kueue(nodes=2)
    world.run.slowdowns["n0"] = 2
    assert (go_on(world, 2 * LOOKS).round, world.reason("EvenPace")) == (1, "NoSuccessor")
    assert len(world.workers) == 2


def test_a_useless_pause_is_risked_again_after_an_hour():
    world, _ = queued_successor()
    world.seconds_until(lambda: world.status.current.stop)
    world.train()
    world.present()[-1].set(gated=False, node="n0", placed_at=world.now)
    go_on(world, LOOKS + 2)
    assert (world.status.round, world.reason("EvenPace")) == (2, "CameBack")
    assert "found only a slow node" in told(world)[-1]
    assert 3500 < world.seconds_until(lambda: world.status.current.stop) < 3600


def test_other_jobs_that_wait_cannot_take_the_room():
    world = under_kueue(rivals=(Rival(START, "another", "h100"),))
    assert world.members()[0].pod.roster.replaces_stragglers


@pytest.mark.parametrize("flaw", ["banned", "slow", "bad"])
def test_only_a_sound_node_is_one_to_spare(flaw):
    world = under_kueue()
    world.run.slowdowns["n0"] = 2
    world.train()
    until = world.now + timedelta(hours=1)
    if flaw == "banned":
        remember(world, bans=[Ban(node="n2", reason="GpuFault", until=until)])
    elif flaw == "slow":
        remember(world, slow_nodes=["n2"])
    else:
        world.bad_nodes["n2"] = BadNode(reason="GpuFault", since=world.now, until=until)
    assert (go_on(world, 2 * LOOKS).round, world.reason("EvenPace")) == (1, "NoSuccessor")
