"""A job whose data is missing fails once, and its status quotes no value from a Secret."""

import pytest

from tests.cluster.machine.waiting import wait_for
from tests.e2e.jobs import PATIENCE_SECONDS, ClusterJob

BY_KEY, BY_SECRET = "purple-walrus", "orange-narwhal"


@pytest.mark.background
def test_a_missing_data_file_fails_the_job_once_with_its_path_and_no_secret(cluster):
    for name, value in (("one", BY_KEY), ("whole", BY_SECRET)):
        cluster.kubectl("create", "secret", "generic", name, f"--from-literal=PLACE={value}")
    job = ClusterJob(cluster, "no-data").create(
        cluster.shared_dir,
        env=[{"name": "SPOT", "valueFrom": {"secretKeyRef": {"name": "one", "key": "PLACE"}}}],
        envFrom=[{"secretRef": {"name": "whole"}}],
        data={"train": [{"uri": f"pvc://mptj-demo/{BY_KEY}/{BY_SECRET}/absent.txt"}]},
    )
    status = job.wait("the job to fail", lambda status: status.phase == "Failed")
    (failed,) = (condition for condition in status.conditions if condition.type == "Failed")
    assert (failed.status, failed.reason, status.round) == ("True", "BadInput", 1)
    for message in (failed.message, status.rounds[0].message):
        assert "pvc://mptj-demo/***/***/absent.txt: no such file" in message
    told = status.to_json() + str(job.events())
    assert (BY_KEY in told, BY_SECRET in told) == (False, False)

    wait_for(
        "its workers to exit",
        lambda: {pod["status"]["phase"] for pod in job.pods()} == {"Failed"},
        PATIENCE_SECONDS,
    )
    assert "absent.txt" in job.kubectl("logs", status.rounds[0].worker)
