"""A job's pods as a group, under Kueue and under Volcano."""

from dataclasses import replace

import pytest

from mptj_api.reasons import Reason
from mptj_operator.state.actions import ApplyPodGroup, CreatePod, DeleteGroup, PatchPod
from tests.unit.operator.world import World, make_config, make_job, training


def under_kueue(nodes=3):
    job = make_job(workers=2, minWorkers=1, scheduling={"queue": "research"})
    world = World(job, make_config(gangScheduler="kueue")).add_nodes(nodes).add_nodes(1, "a100")
    world.settle()
    assert (world.reason(), world.wake_at) == ("Queued", None)
    for worker in world.present():
        worker.set(gated=False)
    world.train()
    return world


def test_under_kueue_the_size_is_fixed():
    assert under_kueue(nodes=1).status.round == 0


def test_under_kueue_a_failed_pod_is_replaced_within_its_group():
    world = under_kueue()
    group, (failed, survivor) = world.status.placement.group, world.members()
    world.kill(failed)
    assert world.settle().placement.group == group
    kept, replacement = world.present()
    assert kept is survivor
    assert replacement.body["spec"] == survivor.body["spec"]


@pytest.mark.parametrize("why", ["EvictionByEvictionAPI", "PreemptionByScheduler"])
def test_under_kueue_any_other_loss_queues_a_new_group(why):
    world = under_kueue()
    group = world.status.placement.group
    world.delete(world.members()[0], why)
    status = world.train()
    assert (status.rounds[0].steps_lost, world.reason()) == (0, "Queued")
    assert DeleteGroup("kueue", group) in world.actions
    assert [worker.pod.group for worker in world.present()] == [status.placement.group] * 2
    assert status.placement.group != group


def test_under_kueue_a_failed_job_frees_its_quota_and_keeps_its_logs():
    world = under_kueue()
    members = world.members()
    world.crash(members[0], Reason.BAD_INPUT)
    world.settle()
    patched = {action.pod.name for action in world.actions if isinstance(action, PatchPod)}
    assert patched == {worker.pod.name for worker in members}
    assert not any(isinstance(action, DeleteGroup) for action in world.actions)
    for worker in members:
        worker.versions.append(replace(worker.pod, retriable=False))
    assert not world.reconcile().actions


def test_under_kueue_a_job_that_names_no_queue_is_placed_as_usual():
    world = training(1, workers=2, minWorkers=1, config=make_config(gangScheduler="kueue"))
    assert (world.status.placement.gang_scheduler, world.status.workers) == (None, 1)


def test_under_kueue_a_waiting_job_is_told_which_workload_to_look_at():
    world = World(make_job(), make_config(gangScheduler="kueue", defaultQueue="shared"))
    status = world.settle()
    assert "from queue shared" in status.conditions[0].message
    assert f"describe workload {status.placement.group}" in status.conditions[0].message


def test_under_kueue_another_size_is_another_group():
    world = under_kueue()
    group = world.status.placement.group
    world.edit(workers=3)
    status = world.train()
    assert status.placement.group != group
    assert [worker.pod.group for worker in world.present()] == [status.placement.group] * 3


def test_under_kueue_pods_that_must_avoid_a_node_are_a_new_group():
    world = under_kueue()
    group = world.status.placement.group
    world.kill(world.members()[0])
    world.cut_off("n0")
    world.notice_dead_nodes()
    status = world.settle()
    assert status.recovery.avoided_nodes == ["n0"]
    assert status.placement.group != group


def under_volcano(**spec):
    job = make_job(workers=3, minWorkers=2, pools=["h100"], **spec)
    return World(job, make_config(gangScheduler="volcano"))


def pod_groups(world):
    return [action.body for action in world.actions if isinstance(action, ApplyPodGroup)]


def test_under_volcano_the_pod_group_is_made_before_its_pods():
    world = under_volcano(scheduling={"queue": "research", "priorityClassName": "high"})
    plan = world.reconcile()
    assert [type(action) for action in plan.actions] == [ApplyPodGroup, *[CreatePod] * 3]
    (group,) = pod_groups(world)
    assert group["spec"] == {"minMember": 2, "queue": "research", "priorityClassName": "high"}
    assert group["metadata"]["name"] == plan.status.placement.group
    assert group["metadata"]["ownerReferences"][0]["uid"] == world.job.uid


def test_under_volcano_the_pod_group_follows_min_workers():
    world = under_volcano()
    world.settle()
    world.edit(min_workers=1)
    world.settle()
    assert [group["spec"]["minMember"] for group in pod_groups(world)] == [2, 1]


def test_under_volcano_a_job_is_queued_until_one_of_its_pods_is_placed():
    world = under_volcano().add_nodes(1)
    group = world.reconcile().status.placement.group
    for worker in world.present():
        worker.set(unschedulable="The pod group is not ready.")
    assert f"describe podgroup {group}" in world.reconcile().status.conditions[0].message
    assert world.reason() == "Queued"
    world.settle()
    assert world.reason() == "NoRoom"


def test_under_volcano_the_pod_group_goes_with_its_pods():
    world = under_volcano().add_nodes(3)
    group = world.train().placement.group
    world.edit(suspend=True)
    world.train()
    assert DeleteGroup("volcano", group) in world.actions
