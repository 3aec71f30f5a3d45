"""One run, through everything that a cluster can do to it."""

from pydoc_data.topics import topics

import pytest

from mptj_api.spec import DataSource
from tests.e2e.jobs import ClusterJob
from tests.e2e.ordeal import Ordeal
from tests.trainer import plants
from tests.trainer.harness import checkpoint_steps, column, curve, train

STEPS = 600
"""The faults take under 300 steps, which leaves as many for a live edit and the end."""


@pytest.mark.timeout(1200)
def test_the_same_run_finishes_whatever_the_cluster_does(cluster, tmp_path):
    # Not sample://python-docs, which differs between the image's Python and this one.
    text = cluster.shared_dir / "text.txt"
    text.write_text("".join(topics.values()))
    job = ClusterJob(cluster, "survivor").create(
        cluster.shared_dir,
        data={"train": [{"uri": "pvc://mptj-demo/text.txt"}]},
        training={"steps": STEPS, "learningRate": 2e-4},
        output={"checkpointEverySeconds": 100_000},
    )
    ordeal = Ordeal(job)
    killed = ordeal.kill_a_rank(ordeal.members[1])
    assert killed.message == "Rank 1 was killed by SIGKILL."
    assert "Rank 1 was killed by SIGKILL." in ordeal.log_of(killed)
    frozen = ordeal.freeze_a_rank(ordeal.members[0])
    assert "Rank 0 froze" in frozen.message
    lost = ordeal.lose_a_node()
    assert "neither its peers nor the operator" in lost.message
    assert all(story.steps_lost <= 20 for story in (killed, frozen, lost))
    at_one_size = len(column(job.spec, "step"))

    planned = [
        *(ordeal.scale(workers) for workers in (3, 1, 2)),
        ordeal.evict(),
        ordeal.delete_the_lead(),
    ]
    assert checkpoint_steps(job.spec) == ordeal.stored
    planned.append(ordeal.suspend_and_resume())
    assert [story.steps_lost for story in planned] == [0] * 6
    steps = range(at_one_size + 2, len(column(job.spec, "step")))
    assert sum(step in steps for step, _ in plants.recorded(job.planted)) == 7 * len(steps)
    ordeal.checkpoint_every(7)
    job.hurry()
    job.wait("the job to succeed", lambda status: status.phase == "Succeeded")
    assert any("killed by SIGKILL" in event["message"] for event in job.events())

    calm = job.spec.but(
        output=job.spec.output.but(uri=str(tmp_path / "calm")),
        data=job.spec.data.but(train=[DataSource(uri=str(text))], cache_uri=None),
    )
    train(calm, plants.record_samples(tmp_path), ranks=2)
    assert curve(job.spec)[:at_one_size] == curve(calm)[:at_one_size]
    assert column(job.spec, "step") == list(range(1, STEPS + 1))
    assert set(column(job.spec, "world_size")) == {1, 2, 3}
    assert set(map(str, plants.recorded(job.planted))) == set(map(str, plants.recorded(tmp_path)))
    assert column(job.spec, "loss") == pytest.approx(column(calm, "loss"), abs=1e-3)
