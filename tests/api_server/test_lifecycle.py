"""A job from `kubectl apply` to its end, and the changes that users plan."""

import json

import pytest

from mptj_api import names
from mptj_api.reasons import Reason
from mptj_api.status import Phase
from tests.api_server.jobs import Job, manifest


def uids(status):
    return [member.uid for member in status.current.members]


def test_a_job_trains_shows_its_progress_and_frees_its_gpus(tenant, harness):
    tenant.nodes(2, gpus=4)
    applied = manifest(workers=2, gpusPerWorker=4)
    tenant.kubectl("apply", "-f", "-", input=json.dumps(applied))
    job = Job(harness, tenant.namespace, "job")
    job.trains(2)

    header, row = tenant.kubectl("get", "mptj").stdout.splitlines()
    shown = dict(zip(header.split(), row.split(), strict=True))
    assert float(shown.pop("LOSS")) == pytest.approx(1 + 1 / int(shown.pop("STEP")))
    assert shown.pop("AGE")
    assert shown == {
        "NAME": "job",
        "PHASE": "Running",
        "WORKERS": "2",
        "POOL": "h100",
        "PRECISION": "bf16",
        "TOKENS/S": "5000",
    }
    ours = {"namespace": tenant.namespace, "training_job": "job"}
    metric = harness.operator.metric
    job.eventually("throughput", lambda: metric("mptj_tokens_per_second", **ours) == 5000)
    assert metric("mptj_gpus", pool="h100", **ours) == 8
    assert 0 < metric("mptj_goodput_ratio", **ours) <= 1
    assert metric("mptj_operator_report_polls_total", result="ok") > 0

    status = job.complete()
    tenant.kubectl("wait", "--for=condition=Succeeded", "mptj/job", "--timeout=60s")
    assert status.last_checkpoint.step == status.progress.step == job.run.history[-1]
    assert status.totals.rounds == {"Completed": 1}
    job.eventually("the GPUs to be free", lambda: not job.holding())
    assert len(job.pods()) == 2
    job.event("Succeeded")
    assert metric("mptj_tokens_per_second", **ours) is None
    stored = harness.get(job.url)["metadata"]
    assert stored["generation"] == 1
    assert "finalizers" not in stored
    assert not [key for key in stored["annotations"] if "kopf" in key]


def test_planned_changes_redo_no_step_and_keep_the_other_pods(tenant):
    tenant.nodes(3)
    job = tenant.submit(workers=2)
    two = job.trains(2)

    tenant.kubectl("scale", "mptj/job", "--replicas=3")
    three = job.trains(3)
    assert uids(three)[:2] == uids(two)
    scale = tenant.harness.get(f"{job.url}/scale")
    assert scale["status"] == {"replicas": 3, "selector": f"{names.JOB_LABEL}=job"}

    evicted = three.current.members[1].name
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted}}
    tenant.harness.request("POST", f"{job.pod_url(evicted)}/eviction", eviction)
    again = job.trains(3, after=three.round)
    assert uids(again)[:2] == [uids(three)[0], uids(three)[2]]
    assert evicted not in [member.name for member in again.current.members]

    job.edit(workers=1)
    assert uids(job.trains(1)) == uids(two)[:1]
    job.eventually("the other pods to go", lambda: len(job.pods()) == 1)

    job.edit(suspend=True)
    job.reaches(Phase.SUSPENDED)
    job.eventually("every pod to go", lambda: not job.pods())
    job.edit(suspend=False, workers=2)
    job.trains(2)

    status = job.complete()
    reasons = [ended.reason for ended in status.rounds]
    assert reasons == ["Scaled", "Evicted", "Scaled", "Suspended", "Completed"]
    assert [ended.steps_lost for ended in status.rounds] == [0] * 5
    assert job.run.history == list(range(1, len(job.run.history) + 1))
    assert status.recovery.failures == 0


def test_a_job_starts_small_and_grows_when_room_appears(tenant):
    tenant.nodes(2)
    job = tenant.submit(workers=3, minWorkers=2)
    small = job.trains(2)
    assert "room for 2 of 3" in job.says("NoRoom", "FullSize").message
    tenant.node("late")
    assert uids(job.trains(3))[:2] == uids(small)
    assert job.status.rounds[-1].reason == Reason.SCALED


def test_a_deadline_and_then_a_ttl_pass_with_no_other_event(tenant, harness):
    job = tenant.submit(pools=["nowhere"], activeDeadlineSeconds=1)
    job.says("DeadlineExceeded", "Failed")
    job.edit(ttlSecondsAfterFinished=2)
    job.eventually("the job to be deleted", lambda: harness.get(job.url) is None)


def test_a_running_job_saves_its_work_at_the_deadline(tenant):
    tenant.nodes(1)
    job = tenant.submit()
    job.trains()
    job.edit(activeDeadlineSeconds=1)
    job.says("DeadlineExceeded", "Failed")
    assert job.status.last_checkpoint.step == job.run.history[-1]
    job.eventually("the GPU to be free", lambda: not job.holding())


@pytest.mark.parametrize("name", ["x" * 63, "llama-3.1-8b", "8b", "x" * 45 + ".y"])
def test_awkward_names_run(tenant, name):
    tenant.nodes(1)
    job = tenant.submit(name, training={"steps": 1})
    job.reaches(Phase.SUCCEEDED)
    assert len(job.pods()[0]["metadata"]["name"]) <= 63


def test_a_sidecar_that_outlives_the_trainer_holds_up_nothing(tenant):
    tenant.nodes(1)
    locked = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    sidecar = {"name": "proxy", "image": "example.test/proxy", "securityContext": locked}
    job = tenant.submit(training={"steps": 2}, podTemplate={"spec": {"containers": [sidecar]}})
    job.reaches(Phase.SUCCEEDED)
    job.eventually("the GPU to be free", lambda: not job.holding())
    assert len(job.pods()) == 1


def test_nothing_reruns_when_a_finished_jobs_pods_and_nodes_go(tenant, harness):
    tenant.nodes(1)
    job = tenant.submit(training={"steps": 1})
    job.reaches(Phase.SUCCEEDED)
    # A report may tell of the end before the pod does, whose GPU is counted until then.
    finished = job.until("its GPU to be free", lambda status: not status.usage.gpus)
    tenant.kubectl("delete", "pods,nodes", "--all")
    job.edit(workers=2)
    after = job.until("the edit to be seen", lambda status: status.observed_generation == 2)
    assert after == finished.but(observed_generation=2)
    assert not job.pods()


def test_a_job_made_again_under_its_name_ignores_the_old_pods(tenant, harness):
    tenant.nodes(2)
    old = tenant.submit()
    before = old.trains()
    # A pod that is slow to go, however soon the garbage collector comes for it.
    harness.kubelet.lost_nodes.add(before.current.members[0].node)
    harness.request("DELETE", old.url)
    new = tenant.submit()
    after = new.trains()
    assert after.round == 1
    assert uids(after) != uids(before)
    assert len(new.holding()) == 2
