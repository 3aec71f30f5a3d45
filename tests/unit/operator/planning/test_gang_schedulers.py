"""A job's pods as a group, under Kueue and under Volcano."""

from dataclasses import replace
from datetime import timedelta

import pytest

from mptj_api.reasons import Reason
from mptj_operator.planning.pods.annotations import BYTES_A_WORKER, LATER_BYTES, LIMIT_BYTES
from mptj_operator.state.actions import ApplyPodGroup, AskForMore, CreatePod, DeleteGroup, PatchPod
from mptj_operator.state.observation import Admission, Node
from mptj_operator.state.pod import Explanation
from tests.unit.operator.world import World, make_config, make_job, training

INSTANCE = "node.kubernetes.io/instance-type"


def under_kueue(nodes=3, spec=None, **settings):
    job = make_job(workers=2, minWorkers=1, scheduling={"queue": "research"}, **spec or {})
    world = (
        World(job, make_config(gangScheduler="kueue"), **settings)
        .add_nodes(nodes)
        .add_nodes(1, "a100")
    )
    world.settle()
    assert (world.reason(), world.wake_at) == ("Queued", None)
    for worker in world.present():
        worker.set(gated=False)
    world.train()
    return world


def with_pods_that_succeed():
    """As when an agent completes the run, and its last report is lost."""
    world = under_kueue()
    for worker in world.members():
        worker.agent.fails_if_terminated = False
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
def test_under_kueue_a_pod_that_succeeds_as_it_leaves_ends_the_group(why):
    world = with_pods_that_succeed()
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


def scale_up_with_room(world):
    world.edit(workers=3)
    world.admission = Admission(world.train().placement.asking, reserved=True)
    world.settle()


def test_under_kueue_another_size_is_another_group():
    world = under_kueue()
    group = world.status.placement.group
    scale_up_with_room(world)
    status = world.train()
    assert status.placement.group != group
    assert [worker.pod.group for worker in world.present()] == [status.placement.group] * 3


def test_under_kueue_a_pod_that_must_avoid_a_node_has_its_groups_role():
    world = under_kueue()
    group, (lost, survivor) = world.status.placement.group, world.members()
    world.cut_off("n0")
    world.notice_dead_nodes()
    status = world.settle()
    assert (status.recovery.avoided_nodes, status.placement.group) == (["n0"], group)
    assert (lost.pod.gone, world.present()[0]) == (True, survivor)
    first, second = (worker.body for worker in world.present())
    assert first["spec"]["affinity"] != second["spec"]["affinity"]
    assert first["metadata"]["annotations"] == second["metadata"]["annotations"]


def test_under_kueue_a_pod_that_will_not_end_is_removed_after_its_grace():
    world = under_kueue()
    stuck = world.members()[0]
    world.crash(stuck, Reason.GPU_FAULT)
    world.dead_nodes.add(stuck.pod.node)  # Its node stays Ready.
    world.settle()
    stuck.set(grace_ends=stuck.kill_at)
    assert world.seconds_until(lambda: stuck.pod.gone) == 300 + world.config.timing.ending
    assert len(world.present()) == 2


def test_under_kueue_a_deactivated_job_whose_pods_succeed_fails_and_makes_no_new_workload():
    world = with_pods_that_succeed()
    for worker in world.members():
        world.delete(worker, "PreemptionByScheduler")
        worker.set(deactivation=Explanation("Deactivated", "The workload is deactivated"))
    status = world.train()
    assert (world.reason("Failed"), status.rounds[0].reason) == ("Deactivated", "Suspended")
    assert {worker.pod.group for worker in world.workers.values()} == {"job-abcde-g0"}


def test_under_kueue_a_scale_up_waits_for_as_long_as_room_is_being_made():
    world = under_kueue()
    scale_up_with_room(world)
    group = world.train().placement.group
    world.admission = Admission(group, under_way=True)
    world.settle()
    assert world.wait(3600).placement.group == group
    world.admission = Admission(group)
    assert world.seconds_until(lambda: len(world.present()) == 2) == pytest.approx(30, abs=0.1)
    world.edit(suspend=True)
    world.settle()
    world.edit(suspend=False)
    world.settle()
    assert (len(world.wait(3600).placement.serials), world.reason()) == (3, "Queued")


def test_under_kueue_a_scale_up_trains_on_while_its_check_is_pending_and_if_it_is_rejected():
    world = under_kueue()
    world.edit(workers=3)
    request = world.train().placement.asking
    world.admission = Admission(request, reserved=True, checking=True)
    assert (world.train().current.cause, world.status.placement.asking) == (None, request)
    world.admission = Admission(request, stop=Explanation("AdmissionCheck", "No stock"))
    assert (world.train().round, world.reason("FullSize")) == (1, "ScaleUpRefused")
    assert DeleteGroup("kueue", request) in world.actions
    assert sum("No stock" in event.message for event in world.events) == 1


def test_under_kueue_a_job_that_fails_withdraws_its_request_for_more():
    world = under_kueue()
    world.edit(workers=3)
    request = world.train().placement.asking
    world.crash(world.members()[0], Reason.BAD_INPUT)
    world.settle()
    assert DeleteGroup("kueue", request) in world.actions


@pytest.mark.parametrize("stop", [None, Explanation("Deactivated")])
def test_under_kueue_a_job_that_loses_its_admission_asks_for_more_only_once_it_is_back(stop):
    world = under_kueue()
    world.edit(workers=3)
    placement = world.train().placement
    for worker in world.members():
        world.delete(worker, "PreemptionByScheduler")
    world.train()
    world.admission = Admission(placement.group, stop=stop)
    assert world.settle().placement.asking is None
    assert DeleteGroup("kueue", placement.asking) in world.actions
    world.admission = Admission(placement.group)
    (running,) = (each for each in world.settle().conditions if each.type == "Running")
    assert "the rest of 3 workers once it trains again" in running.message
    world.admission = None
    for worker in world.present():
        worker.set(gated=False)
    assert world.train().placement.asking == placement.asking


def test_under_kueue_a_scale_up_into_another_queue_does_not_wait_in_the_old_one():
    world = under_kueue()
    world.edit(workers=3, scheduling=world.job.spec.scheduling.but(queue="large"))
    assert world.train().next_serial == 5
    labels = [worker.body["metadata"]["labels"] for worker in world.present()]
    assert [each["kueue.x-k8s.io/queue-name"] for each in labels] == ["large"] * 3
    assert not any(isinstance(action, AskForMore) for action in world.actions)


@pytest.mark.parametrize("harmless", [{}, {"pools": ["h100"]}])
def test_under_kueue_a_change_to_the_chart_leaves_a_waiting_scale_up_and_its_admission(harmless):
    world = under_kueue()
    world.edit(workers=3, **harmless)
    placement = world.train().placement
    pools = [pool.but(tolerations=[{"key": "new"}]) for pool in world.config.pools]
    world.config = world.config.but(pools=pools)
    world.train()
    world.edit(ttl_seconds_after_finished=9, output=world.job.spec.output.but(keep_checkpoints=9))
    assert (world.train().placement, world.status.round) == (placement, 1)
    assert world.reason("UpToDate") == "WaitsForNextRound"


def test_under_kueue_a_waiting_scale_up_follows_an_edit_made_while_storage_was_away():
    world = under_kueue()
    world.edit(workers=3)
    world.train()
    world.run.storage_away_since = world.time
    world.train()
    world.edit(scheduling=world.job.spec.scheduling.but(queue="large"))
    assert world.train().placement.serials == [0, 1]
    world.run.storage_away_since = None
    world.train()
    assert world.train().placement.serials == [2, 3, 4]


def test_under_kueue_a_request_that_is_wanted_again_is_no_longer_deleted():
    world = under_kueue()
    world.edit(workers=3)
    request = world.train().placement.asking
    world.protecting_groups = True
    world.edit(workers=2)
    assert [group.name for group in world.reconcile().status.given_up] == [request]
    world.edit(workers=3)
    plan = world.reconcile()
    assert (plan.status.placement.asking, plan.status.given_up) == (request, None)
    assert DeleteGroup("kueue", request) not in plan.actions


def test_under_kueue_a_group_lost_during_a_scale_up_is_followed_by_one_of_the_new_size():
    world = with_pods_that_succeed()
    world.edit(workers=3)
    world.train()
    world.delete(world.members()[0], "EvictionByEvictionAPI")
    assert world.train().placement.serials == [2, 3, 4]


def test_under_kueue_a_mistyped_pool_does_not_undo_a_deactivation():
    world = under_kueue()
    world.kill(world.members()[0])
    group = world.settle().placement.group
    world.admission = Admission(group, stop=Explanation("Deactivated"))
    for pools in (["typo"], []):
        world.edit(pools=pools)
        assert (world.settle().placement.group, world.reason()) == (group, "Deactivated")


def deactivated_with_full_annotations():
    """A job whose pods' annotations have room for its two workers, and not a byte more."""

    def padded(size):
        annotations = {"padding": "x" * size}
        return under_kueue(spec={"podTemplate": {"metadata": {"annotations": annotations}}})

    annotations = padded(0).present()[0].body["metadata"]["annotations"]
    used = sum(len(key + text) for key, text in annotations.items())
    world = padded(LIMIT_BYTES - LATER_BYTES - 2 * BYTES_A_WORKER - used)
    world.kill(world.members()[0])
    world.admission = Admission(world.settle().placement.group, stop=Explanation("Deactivated"))
    world.settle()
    assert world.reason() == "Deactivated"
    return world


def test_under_kueue_a_deactivated_job_replaces_no_pod_once_the_annotations_overflow():
    world = deactivated_with_full_annotations()
    made = len(world.workers)
    world.edit(recovery=world.job.spec.recovery.but(stall_timeout_seconds=1_000_000))
    world.delete(world.present()[-1])
    world.settle()
    assert (world.reason("Failed"), len(world.workers)) == ("InvalidPod", made)


def test_under_kueue_a_scale_up_of_a_deactivated_job_is_checked_once_the_job_is_active():
    world = deactivated_with_full_annotations()
    made = len(world.workers)
    world.edit(workers=3)
    world.settle()
    assert (world.reason(), len(world.workers)) == ("Deactivated", made)
    world.admission = None
    for worker in world.present():
        worker.set(gated=False)
    world.train()
    assert (world.reason("FullSize"), len(world.workers)) == ("InvalidPod", made)


def test_under_kueue_a_silent_scheduler_is_timed_from_the_admission():
    job = make_job(scheduling={"queue": "research"})
    world = World(job, make_config(gangScheduler="kueue"))
    world.settle()
    world.wait(3600)
    world.present()[0].set(gated=False, ungated_at=world.now)
    assert world.reconcile().wake_at == world.now + timedelta(seconds=30)
    assert world.reason() == "Starting"


def test_under_kueue_a_group_that_has_trained_waits_an_hour_for_a_node():
    world = under_kueue(nodes=2)
    group = world.status.placement.group
    world.cut_off("n0")
    world.notice_dead_nodes()
    world.settle()
    world.present()[-1].set(gated=False)
    assert world.seconds_until(lambda: DeleteGroup("kueue", group) in world.actions) == 3600


def test_under_kueue_pods_made_before_and_after_an_edit_have_one_role():
    job = make_job(workers=2, scheduling={"queue": "research"})
    world = World(job, make_config(gangScheduler="kueue"))
    world.settle()
    world.edit(recovery=job.spec.recovery.but(stall_timeout_seconds=7))
    world.delete(world.present()[0])
    world.settle()
    annotations = (worker.body["metadata"]["annotations"] for worker in world.present())
    first, second = (each["kueue.x-k8s.io/role-hash"] for each in annotations)
    assert (first, world.status.next_serial) == (second, 3)


def test_a_retry_after_a_deactivation_has_its_whole_deadline_and_no_more():
    world = under_kueue()
    world.edit(active_deadline_seconds=100)
    world.kill(world.members()[0])
    group = world.settle().placement.group
    for reason in ("Deactivated", "MaximumExecutionTimeExceeded"):
        world.admission = Admission(group, stop=Explanation(reason))
        world.settle()
        world.wait(1000)
    world.job = replace(world.job, retry="1")
    assert world.seconds_until(lambda: world.reason("Failed")) == 100


@pytest.mark.parametrize(("own_nodes", "ruled_out"), [(0, {}), (1, {INSTANCE: ["n1"]})])
def test_a_pool_with_no_node_rules_out_no_type_that_it_may_share(own_nodes, ruled_out):
    job = make_job(pools=["h100"], scheduling={"queue": "research"})
    world = World(job, make_config(gangScheduler="kueue")).add_nodes(own_nodes)
    world.nodes["other"] = Node(frozenset({"a100"}), labels={INSTANCE: "n1"})
    assert world.settle().placement.foreign_labels == ruled_out


def test_pods_that_kueue_queues_one_by_one_say_so_and_hold_no_gpu_for_ever():
    world = World(make_job(workers=2, pools=["h100"])).add_nodes(2)
    world.reconcile()
    admitted, waiting = world.present()
    admitted.set(queued_alone="default")
    waiting.set(queued_alone="default", gated=True)
    world.settle()
    assert world.reason() == "QueuedAlone"
    assert world.seconds_until(lambda: admitted.pod.gone) == 30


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
    assert group["spec"].pop("minResources") == {
        "nvidia.com/gpu": "2",
        "requests.nvidia.com/gpu": "2",
    }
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


def test_under_volcano_a_group_is_remembered_after_its_pods_until_it_can_be_deleted():
    job = make_job(workers=2, activeDeadlineSeconds=10)
    world = World(job, make_config(gangScheduler="volcano"), protecting_groups=True)
    group = world.settle().placement.group
    world.wait(20)
    assert ([each.name for each in world.settle().given_up], world.present()) == ([group], [])
    world.protecting_groups = False
    world.reconcile()
    assert (world.deleted_groups, world.settle().given_up) == ({group}, None)
