"""The tuned path in the image as shipped: its own compiler, no root, and a read-only disk."""

import gzip
import json
import re

import pytest

from tests.e2e.exported import loss_on
from tests.e2e.jobs import ClusterJob
from tests.trainer.harness import column

STEPS = 30
PATIENCE_SECONDS = 1200
"""The C++ compiler takes minutes on a busy machine."""


@pytest.mark.background
@pytest.mark.timeout(2 * PATIENCE_SECONDS)
def test_a_compiled_bf16_job_trains_to_an_exported_model(cluster):
    training = {"compile": True, "steps": STEPS, "profile": {"firstStep": STEPS, "steps": 1}}
    job = ClusterJob(cluster, "compiled").create(
        cluster.shared_dir, workers=1, training=training, precision={"mode": "bf16"}
    )
    job.hurry()
    status = job.wait("the job to end", lambda status: status.phase.finished, PATIENCE_SECONDS)
    output = cluster.shared_dir / "compiled"

    assert (status.phase, status.round) == ("Succeeded", 1), status.rounds
    assert status.recovery.remedies.without == []
    setup = json.loads((output / "done.json").read_text())["setup"]
    assert setup["precision"] == "bf16"
    assert "compile" in setup["optimisations"]
    (pod,) = job.pods()
    assert pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    assert pod["spec"]["containers"][0]["image"] == cluster.images.trainer.name

    assert (job.planted / "library-path").read_text() == "/usr/local/nvidia/lib64", "for GKE"
    (maps,) = job.planted.glob("maps-*")
    assert re.search(r"r-xp .* /tmp/inductor/\S+\.so", maps.read_text())
    (trace,) = (output / "profile").iterdir()
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    graphs = [event for event in events if "Call CompiledFxGraph" in event.get("name", "")]
    assert len(graphs) >= 2 * 2 + 1, "both blocks, forward and backward, and the loss"

    assert column(job.spec, "step") == list(range(1, STEPS + 1))
    assert loss_on("the name in the", output / "model") < 5, "an untrained model has 5.6"
