"""What `make demo` does, with the operator under the chart's own ServiceAccount."""

import re

import pytest

from mptj_api.spec import JobSpec
from tests.cluster import demo
from tests.e2e.exported import loss_on
from tests.e2e.jobs import ClusterJob
from tests.trainer.harness import history, spec_fields


def test_the_demo_trains_on_two_nodes_and_the_model_loads(cluster, capfd):
    assert demo.on_cluster(cluster) == 0
    shown, job = capfd.readouterr().out, ClusterJob(cluster, "quickstart")
    output = cluster.shared_dir / "quickstart"
    last = history(JobSpec.model_validate(spec_fields(output, output)))[-1]

    assert (last["step"], last["world_size"], last["precision"]) == (100, 2, "bf16")
    assert {pod["spec"]["nodeName"] for pod in job.pods()} == set(cluster.nodes)
    assert {pod["status"]["phase"] for pod in job.pods()} <= {"Succeeded", "Running"}
    row = job.kubectl("get", "mptj", "quickstart", "--no-headers").split()
    assert [row[1], *row[3:6]] == ["Succeeded", "cpu", "bf16", "100"]

    metrics = {name: float(value) for name, value in re.findall(r"(mptj_\w+)\{.*\} (\S+)", shown)}
    assert metrics["mptj_loss"] == pytest.approx(last["loss"], rel=1e-5)
    assert metrics["mptj_tokens_per_second"] > 0
    assert metrics["mptj_loss_scale"] == 1
    assert str(output / "model") in shown
    bandwidth = 'mptj_all_reduce_bytes_per_second{training_job="quickstart"}'
    assert cluster.query(f"max_over_time({bandwidth}[10m])")[0].value > 0

    text = "The value of the expression is assigned to the name in the current scope."
    assert loss_on(text, output / "model") < 3.5, "an untrained model has 5.6"
