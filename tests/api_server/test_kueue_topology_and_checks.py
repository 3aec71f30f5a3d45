"""Jobs in a Kueue queue that has a topology or an admission check.

`kueue.py` stands in for Kueue. Each test has also passed with the real one.
"""

from datetime import UTC, datetime

import pytest

from mptj_api import names
from mptj_api.reasons import Reason
from tests.api_server.jobs import H100
from tests.api_server.kueue import BOOKING
from tests.api_server.kueue_jobs import QUEUED, says, workloads


@pytest.mark.parametrize("flaw", ["GPU fault", "condition", "straggler"])
def test_with_a_topology_a_job_gets_off_a_node_that_it_has_left(tenant, harness, kueue, flaw):
    tenant.nodes(3)
    kueue.add_queue("research", topology=True, any=({}, 2))
    job = tenant.submit(**QUEUED)
    bad, _ = job.trains(2).current.members
    if flaw == "GPU fault":
        job.crash(bad.name, Reason.GPU_FAULT)
    elif flaw == "condition":
        shown = [{"type": kind, "status": "True"} for kind in ("Ready", "GpuMemWatch")]
        url = f"/api/v1/nodes/{bad.node}/status"
        harness.request("PATCH", url, {"status": {"conditions": shown}})
    else:
        job.slow_down(bad.node)
    status = job.trains(2, after=1)
    assert bad.node not in [member.node for member in status.current.members]
    assert flaw == "GPU fault" or status.rounds[0].steps_lost == 0
    assert bad.node in job.event("Requeued")["message"]


def repair(harness, node):
    repaired = {"annotations": {names.REPAIRED_ANNOTATION: datetime.now(UTC).isoformat()}}
    harness.request("PATCH", f"/api/v1/nodes/{node}", {"metadata": repaired})


def test_with_a_topology_a_job_that_lacks_nodes_takes_back_a_repaired_one(tenant, harness, kueue):
    tenant.nodes(2)
    kueue.add_queue("research", topology=True, any=({}, 2))
    job = tenant.submit(**QUEUED)
    bad, _ = job.trains(2).current.members
    job.crash(bad.name, Reason.GPU_FAULT)
    says(job, "allows to fit only 1")
    repair(harness, bad.node)
    job.trains(2, after=1)


def test_with_a_topology_a_scale_up_waits_for_a_banned_node_to_be_repaired(tenant, harness, kueue):
    tenant.nodes(3)
    kueue.add_queue("research", topology=True, any=({}, 3))
    job = tenant.submit(**QUEUED)
    bad, _ = job.trains(2).current.members
    job.crash(bad.name, Reason.GPU_FAULT)
    job.trains(2, after=1)
    job.edit(workers=3)
    says(job, "topology")
    repair(harness, bad.node)
    assert job.trains(3).round == 3


def test_with_a_topology_a_scale_up_happens_once_there_is_a_node(tenant, kueue):
    tenant.nodes(2)
    kueue.add_queue("research", topology=True, any=({}, 3))
    job = tenant.submit(**QUEUED)
    job.trains(2)
    job.edit(workers=3)
    says(job, "topology")
    tenant.node("later")
    (ended,) = job.trains(3).rounds
    assert (ended.reason, ended.steps_lost) == ("Scaled", 0)


def waiting_for_a_check(tenant, kueue):
    """A job that trains on two workers, and whose request for a third has quota."""
    tenant.nodes(3, H100 | {BOOKING: "1"})
    kueue.add_queue("research", check=True, any=({}, 3))
    job = tenant.submit(**QUEUED)
    kueue.answer_check(says(job, "check capacity is Pending").placement.group, "Ready")
    job.trains(2)
    job.edit(workers=3)
    status = says(job, "room for 3. It says: Admission check capacity is Pending")
    assert (status.round, status.current.cause) == (1, None)
    return job, status.placement.asking


@pytest.mark.parametrize("workers", [2, 3])
def test_a_scale_up_waits_for_its_checks_and_goes_back_if_the_next_are_late(tenant, kueue, workers):
    job, request = waiting_for_a_check(tenant, kueue)
    (pod_set,) = job.harness.get(kueue.url(request))["spec"]["podSets"]
    assert BOOKING not in pod_set["template"]["spec"].get("nodeSelector", {})
    kueue.answer_check(request, "Ready")
    job.until("the larger group", lambda status: status.next_serial > 2)
    if workers == 2:
        job.event("ScaleUpRefused")
    status = job.until("a group", lambda s: s.placement and len(s.placement.serials) == workers)
    kueue.answer_check(status.placement.group, "Ready")
    assert job.trains(workers, after=1).rounds[0].steps_lost == 0


def test_a_scale_up_that_a_check_rejects_leaves_the_round_alone(tenant, kueue):
    job, request = waiting_for_a_check(tenant, kueue)
    kueue.answer_check(request, "Rejected")
    job.says("ScaleUpRefused", "FullSize")
    job.eventually("its request to go", lambda: request not in workloads(kueue))
    assert job.trains(2).round == 1
