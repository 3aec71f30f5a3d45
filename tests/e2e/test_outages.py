"""An FP16 job in a restricted namespace, watched while the operator and the API server fail."""

import os
import signal
import time
from contextlib import suppress

from tests.cluster.local_cluster import OPERATOR_NAMESPACE
from tests.cluster.machine.waiting import wait_for
from tests.e2e.jobs import ClusterJob, leading_operator
from tests.monitoring.queries import panels_without_data
from tests.trainer.harness import column, history

NAMESPACE = "locked-down"
OUTAGE_SECONDS = 30


def goes_on(job):
    """Wait until an operator has seen a step that is yet to be taken."""
    step = len(history(job.spec))
    assert job.wait("progress", lambda status: status.progress.step > step).round == 1


def kill_the_leader(cluster):
    leader = leading_operator(cluster)["metadata"]["name"]
    for pid in cluster.pod_pids(leader, OPERATOR_NAMESPACE):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def cut_off_the_api_server(cluster, job):
    cluster.stop_api_server()
    try:
        until, step = time.monotonic() + OUTAGE_SECONDS, len(history(job.spec))
        wait_for(
            "training to go on through the outage",
            lambda: time.monotonic() > until and len(history(job.spec)) > step + 10,
            timeout=120,
        )
    finally:
        cluster.start_api_server()


def test_outages_cause_no_round_and_every_panel_has_data(cluster):
    cluster.kubectl("create", "namespace", NAMESPACE)
    cluster.kubectl(
        "label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted"
    )
    began = time.time()
    job = ClusterJob(cluster, "half", NAMESPACE).create(
        cluster.create_shared_claim(NAMESPACE),
        data={"evalFraction": 0.001},
        training={"steps": 500, "evalEverySteps": 50, "globalBatchSize": 2},
        precision={"mode": "fp16", "lossScale": {"initial": 2**26, "growthInterval": 20}},
        output={"checkpointEverySteps": 50},
    )
    job.wait("a logged step", lambda status: status.progress)

    kill_the_leader(cluster)
    goes_on(job)
    cut_off_the_api_server(cluster, job)
    goes_on(job)
    cluster.wait_for_nodes()
    job.hurry()
    assert job.wait("the job to succeed", lambda status: status.phase == "Succeeded").round == 1

    labels = f'namespace="{NAMESPACE}",training_job="half"'
    finished = f'mptj_job_phase{{{labels},phase="Succeeded"}} == 1'
    wait_for("Prometheus to see it finish", lambda: cluster.query(finished))
    end = time.time() + 1
    assert panels_without_data(cluster.prometheus.url, NAMESPACE, "half", began, end) == set()

    def scraped(metric):
        found = cluster.query_range(f"{metric}{{{labels}}}", began, end)
        return {value for series in found for _, value in series.samples}

    for key in ("loss_scale", "tokens_per_second"):
        assert len(scraped(f"mptj_{key}")) > 1
        assert scraped(f"mptj_{key}") <= set(column(job.spec, key))
    skipped = history(job.spec)[-1]["skipped_steps"]["overflow"]
    assert max(scraped("mptj_skipped_steps_total")) == skipped > 0
