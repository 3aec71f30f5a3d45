"""A job whose row fits no single rank takes another layout at each size, and keeps its curve."""

from pydoc_data.topics import topics

import pytest

from mptj_api import names
from mptj_api.sizing import search
from mptj_api.sizing.memory import Deployment
from mptj_api.spec import DataSource
from mptj_cli.plan import model_shape
from tests.e2e.bad_node import SMALL_MEMORY_BYTES, small_memory
from tests.e2e.jobs import ClusterJob
from tests.e2e.ordeal import Ordeal
from tests.trainer.harness import column, train

STEPS = 300
HALF_ON_EACH_NODE = {
    "maxSkew": 1,
    "topologyKey": "kubernetes.io/hostname",
    "whenUnsatisfiable": "DoNotSchedule",
    "labelSelector": {"matchLabels": {names.JOB_LABEL: "long-rows"}},
}
"""So the pods of a lost node find no other place, and the job has to shrink."""


@pytest.mark.timeout(900)
def test_a_split_row_is_scaled_and_loses_a_node(cluster, tmp_path):
    text = cluster.shared_dir / "long-rows.txt"
    text.write_text("".join(topics.values()))
    job = ClusterJob(cluster, "long-rows").create(
        cluster.shared_dir,
        workers=3,
        minWorkers=2,
        fault=small_memory,
        model={"config": {"num_attention_heads": 4}},
        data={"train": [{"uri": f"pvc://mptj-demo/{text.name}"}], "sequenceLength": 1024},
        training={"steps": STEPS, "globalBatchSize": 1, "learningRate": 2e-4},
        output={"checkpointEverySeconds": 100_000},
        podTemplate={"spec": {"topologySpreadConstraints": [HALF_ON_EACH_NODE]}},
    )
    whole_rows = job.spec.but(sharding=job.spec.sharding.but(context_parallel=1))
    plan = Deployment(whole_rows, model_shape(job.spec), "fp32", 4, SMALL_MEMORY_BYTES, "cpu")
    assert not search.can_fit(plan)

    job.trains(3, after_round=0)
    ordeal = Ordeal(job)
    layouts = [ordeal.status.layout]
    assert ordeal.scale(4).steps_lost == 0
    layouts.append(ordeal.status.layout)
    ordeal.lose_a_node()
    layouts.append(ordeal.status.layout)
    assert ordeal.status.current.setup.from_snapshot
    assert [(each.data, each.context) for each in layouts] == [(1, 3), (1, 4), (1, 2)]
    job.hurry()
    job.wait("the job to succeed", lambda status: status.phase == "Succeeded")

    calm = job.spec.but(
        output=job.spec.output.but(uri=str(tmp_path / "calm")),
        data=job.spec.data.but(train=[DataSource(uri=str(text))], cache_uri=None),
    )
    train(calm)
    assert {each["context"] for each in column(job.spec, "layout")} == {2, 3, 4}
    assert column(job.spec, "loss") == pytest.approx(column(calm, "loss"), abs=1e-4)
