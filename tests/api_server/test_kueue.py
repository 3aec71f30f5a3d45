"""Jobs under Kueue, which `kueue.py` stands in for. Each test has also passed with the real one."""

import pytest

from mptj_api import names
from mptj_api.reasons import Reason
from mptj_api.status import Phase
from mptj_operator.runtime import kube
from tests.api_server.jobs import A100, H100
from tests.api_server.kueue import MAX_SECONDS
from tests.api_server.kueue_jobs import QUEUED, says, workloads
from tests.api_server.policies import frozen

ACCELERATOR, INSTANCE = "cloud.google.com/gke-accelerator", "node.kubernetes.io/instance-type"
SIDECAR = {
    "name": "proxy",
    "image": "example.test/proxy",
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}


@pytest.fixture
def queue(kueue, tenant):
    """Three nodes, and quota for two."""
    tenant.nodes(3)
    kueue.add_queue("research", any=({}, 2))
    return kueue


def workload(kueue, job):
    return job.eventually(
        "the Workload",
        lambda: (it := job.status.placement) and job.harness.get(kueue.url(it.group)),
    )


def identity(kueue, job):
    return workload(kueue, job)["metadata"]["uid"]


def holds(kueue, job, kind):
    conditions = workload(kueue, job).get("status", {}).get("conditions", ())
    return any((each["type"], each["status"]) == (kind, "True") for each in conditions)


def behind(tenant, kueue):
    """Another job, which gets the quota as soon as the first lets go of it."""
    other = tenant.submit("other", **QUEUED)
    says(other, "insufficient")
    return other


@pytest.mark.parametrize(
    ("key", "wrong", "right"),
    [(ACCELERATOR, "nvidia-a100-80gb", "nvidia-h100-80gb"), (INSTANCE, "a2-ultra", "a3-high")],
)
def test_a_job_gets_the_flavor_that_has_its_gpus(tenant, kueue, key, wrong, right):
    tenant.node("a100", A100 | {key: wrong}, gpus=2)
    node = tenant.node("h100", H100 | {key: right}, gpus=2)
    kueue.add_queue("research", first=({key: wrong}, 2), second=({key: right}, 2))
    job = tenant.submit(**QUEUED)
    status = job.trains(2)
    assert ({member.node for member in status.current.members}, status.next_serial) == ({node}, 2)


def test_a_flavor_with_no_node_of_the_pool_is_named_and_its_quota_given_back(tenant, kueue):
    tenant.node("h100", H100 | {"rack": "a"}, gpus=2)
    kueue.add_queue("research", small=({"rack": "b"}, 2))
    job = tenant.submit(**QUEUED)
    assert "rack=b, and pool h100 has none" in job.event("WrongFlavor")["message"]
    says(job, "doesn't match node affinity")
    assert not holds(kueue, job, "QuotaReserved")
    tenant.node("later", H100 | {"rack": "b"}, gpus=2)
    job.trains(2)


@pytest.mark.parametrize("loss", ["lagging phase", "sidecar", "eviction", "lost node", "GPU fault"])
def test_a_job_that_loses_one_pod_keeps_its_admission(tenant, harness, queue, loss):
    template = {"spec": {"containers": [SIDECAR]}} if loss == "sidecar" else {}
    job = tenant.submit(**QUEUED, podTemplate=template)
    lost, survivor = job.trains(2).current.members
    before, other = identity(queue, job), behind(tenant, queue)
    if loss == "eviction":
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": lost.name}}
        harness.request("POST", f"{job.pod_url(lost.name)}/eviction", eviction)
    elif loss == "lost node":
        harness.lose_node(lost.node)
    elif loss == "GPU fault":
        job.crash(lost.name, Reason.GPU_FAULT)
    else:
        job.worker(lost.name).phase_lags = loss == "lagging phase"
        job.kill(lost.name, exitCode=1)
    if loss == "lagging phase":
        says(job, f"Replacing {lost.name}, once it has ended")
        assert len(job.pods()) == 2
        job.worker(lost.name).phase_lags = False
    status = job.trains(2, after=1)
    assert (identity(queue, job), status.next_serial, other.status.round) == (before, 3, 0)
    assert survivor in status.current.members
    if loss == "GPU fault":
        assert lost.node not in [member.node for member in status.current.members]


def test_a_preempted_job_loses_no_step_and_keeps_its_workload(tenant, queue):
    job = tenant.submit(**QUEUED)
    job.trains(2)
    before = identity(queue, job)
    with queue.preempting():
        says(job, "insufficient")
    (ended,) = job.trains(2, after=1).rounds
    assert (ended.reason, ended.steps_lost, identity(queue, job)) == ("Preempted", 0, before)


@pytest.mark.parametrize("edited", [False, True])
def test_a_deactivated_job_stops_until_it_is_active_again(tenant, harness, queue, edited):
    job = tenant.submit(**QUEUED)
    url, before = queue.url(job.trains(2).placement.group), identity(queue, job)
    harness.request("PATCH", url, {"spec": {"active": False}})
    assert "The workload is deactivated" in job.says("Deactivated").message
    if edited:
        job.edit(env=[{"name": "EDITED", "value": "1"}])
    other = tenant.submit("other", **QUEUED)
    other.trains(2)
    other.complete()
    status = job.status
    assert (status.phase, status.round, status.rounds[0].steps_lost) == (Phase.SUSPENDED, 1, 0)
    harness.request("PATCH", url, {"spec": {"active": True}})
    assert job.trains(2, after=1).clocks.suspended_since is None
    assert (identity(queue, job) == before) != edited


def test_a_job_past_its_maximum_time_fails_and_can_be_retried(tenant, harness, queue):
    job = tenant.submit(**QUEUED, podTemplate={"metadata": {"labels": {MAX_SECONDS: "6"}}})
    job.reaches(Phase.FAILED)
    failure = job.says("MaximumExecutionTimeExceeded", "Failed")
    assert "exceeding the maximum execution time" in failure.message
    job.edit(podTemplate=None)
    harness.request("PATCH", job.url, {"metadata": {"annotations": {names.RETRY_ANNOTATION: "1"}}})
    job.event("Retried")
    job.trains(2)


def test_a_round_that_has_taken_no_step_is_ready(tenant, queue):
    job = tenant.submit(**QUEUED, suspend=True)
    job.pause()
    job.edit(suspend=False)

    def ready():
        conditions = (each for pod in job.pods() for each in pod["status"].get("conditions", ()))
        return [each["status"] for each in conditions if each["type"] == "Ready"] == ["True"] * 2

    job.eventually("ready pods", ready)
    assert job.status.current.step is None


def test_a_job_with_no_queue_joins_the_default_one_as_a_gang(tenant, kueue):
    tenant.nodes(3)
    kueue.add_queue("default", any=({}, 3))
    first = tenant.submit("first", workers=2, pools=["h100"])
    assert first.trains(2).queue == "default"
    second = tenant.submit("second", workers=2, pools=["h100"])
    says(second, "insufficient")
    second.eventually(
        "no GPU held", lambda: not any("nodeName" in p["spec"] for p in second.pods())
    )
    first.complete()
    second.trains(2)


def test_a_scale_up_beyond_the_quota_keeps_its_admission_through_a_crash(tenant, queue):
    job = tenant.submit(**QUEUED)
    lost, _ = job.trains(2).current.members
    before, other = identity(queue, job), behind(tenant, queue)
    job.edit(workers=3)
    says(job, "until the queue has room for 3. It says:")
    assert job.status.round == 1
    job.kill(lost.name, exitCode=1)
    job.trains(2, after=1)
    assert (identity(queue, job), other.status.round, len(workloads(queue))) == (before, 0, 3)
    job.edit(workers=2)
    job.eventually("its request to go", lambda: len(workloads(queue)) == 2)


def test_a_request_for_more_is_made_and_withdrawn_though_both_are_refused_at_first(
    tenant, harness, queue
):
    def failed_passes():
        return harness.operator.metric("mptj_operator_reconcile_errors_total") or 0

    job = tenant.submit(**QUEUED)
    lost, _ = job.trains(2).current.members
    own = workload(queue, job)
    probe = {key: own[key] for key in ("apiVersion", "kind", "spec")}
    with frozen(tenant, "create", "workloads", probe | {"metadata": {"name": "probe"}}):
        job.edit(workers=3)
        assert "frozen" in job.says("RequestRefused", "FullSize").message
    says(job, "until the queue has room for 3. It says:")
    with frozen(tenant, "delete", "workloads", own):
        before = failed_passes()
        job.edit(workers=2)
        job.eventually("the deletion to fail", lambda: failed_passes() > before)
        job.kill(lost.name, exitCode=1)
        (request,) = job.trains(2, after=1).given_up
        assert request.name in workloads(queue)
        harness.restart_operator()
    job.until("its request to go", lambda status: not status.given_up)
    assert len(workloads(queue)) == 1


def test_a_job_whose_workload_is_protected_frees_its_gpus_and_then_its_quota(tenant, queue):
    job = tenant.submit(**QUEUED)
    job.trains(2)
    with frozen(tenant, "delete", "workloads", workload(queue, job)):
        job.edit(suspend=True)
        job.eventually(
            "its pods to end",
            lambda: all(pod["status"]["phase"] != "Running" for pod in job.pods()),
        )
    job.until("its Workload to go", lambda status: not status.given_up)
    left = tenant.harness.get(queue.url())["items"]
    assert [each for each in left if "deletionTimestamp" not in each["metadata"]] == []
    job.eventually("Kueue to lift its finalizer", lambda: not workloads(queue))


def test_a_scale_up_happens_once_the_queue_has_room(tenant, kueue):
    tenant.nodes(3)
    kueue.add_queue("research", any=({}, 3))
    job, other = tenant.submit(**QUEUED), tenant.submit("other", **QUEUED | {"workers": 1})
    job.trains(2), other.trains(1)
    job.edit(workers=3)
    says(job, "insufficient")
    other.complete()
    (ended,) = job.trains(3).rounds
    assert (ended.reason, ended.steps_lost) == ("Scaled", 0)
    assert [name for name in workloads(kueue) if "-to-" in name] == []


def test_a_scale_up_with_quota_and_no_node_goes_on_at_the_old_size(tenant, kueue):
    tenant.nodes(2)
    kueue.add_queue("research", any=({}, 3))
    job = tenant.submit(**QUEUED)
    job.trains(2)
    job.edit(workers=3)
    assert "no room for 3 workers" in job.says("ScaleUpRefused", "FullSize").message
    assert job.trains(2, after=1).rounds[0].steps_lost == 0


def test_a_straggler_goes_first_and_the_job_keeps_its_admission(tenant, queue):
    job = tenant.submit(**QUEUED)
    slow, _ = job.trains(2).current.members
    before = identity(queue, job)
    job.slow_down(slow.node)
    status = job.trains(2, after=1)
    (ended,) = status.rounds
    assert (ended.reason, ended.steps_lost, identity(queue, job)) == ("Straggler", 0, before)
    assert slow.node not in [member.node for member in status.current.members]
    assert (workloads(queue), status.next_serial) == ([status.placement.group], 3)


def test_an_edit_to_a_timeout_keeps_a_waiting_jobs_place(tenant, queue):
    first = tenant.submit(**QUEUED)
    first.trains(2)
    job = behind(tenant, queue)
    before = identity(queue, job)
    job.edit(recovery={"stallTimeoutSeconds": 777})
    job.until("the edit to be seen", lambda status: status.observed_generation == 2)
    first.complete()
    job.trains(2)
    assert identity(queue, job) == before


def test_scaling_and_deleting_give_the_quota_back(tenant, harness, kueue):
    tenant.nodes(3)
    kueue.add_queue("research", any=({}, 3))
    job = tenant.submit(**QUEUED)
    job.trains(2)
    job.edit(workers=3)
    assert job.trains(3).rounds[0].steps_lost == 0
    other = behind(tenant, kueue)
    # As the garbage collector does, which takes a while to learn of a new kind.
    harness.request("DELETE", job.url)
    harness.request("DELETE", kube.pod_path(job.namespace), labelSelector=f"{names.JOB_LABEL}=job")
    other.trains(2)
    job.eventually("its pods to go", lambda: not job.pods())
