"""A job that the last release began, under today's operator and CRD."""

import os
import shutil
import signal

import pytest

from mptj_api import names
from tests.cluster.images import REPOSITORY
from tests.cluster.machine.waiting import wait_for
from tests.compatibility import release
from tests.e2e.jobs import PATIENCE_SECONDS, ClusterJob, operator_pods
from tests.trainer.harness import column


def images_of(pods):
    return {pod["spec"]["containers"][0]["image"] for pod in pods}


def served_schema(cluster):
    crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    return cluster.get(f"{crds}/{names.PLURAL}.{names.GROUP}")["spec"]["versions"]


def install(cluster, source=REPOSITORY):
    cluster.reload(source)
    wait_for(
        "the earlier operator to be gone",
        lambda: images_of(operator_pods(cluster)) == {cluster.images.operator.name},
        PATIENCE_SECONDS,
    )
    return cluster.images


@pytest.fixture
def todays_schema(cluster):
    return served_schema(cluster)


@pytest.fixture
def released(cluster, todays_schema, tmp_path):
    """The release's code and chart. Today's dependencies spare its images an install of torch."""
    source = shutil.copytree(release.checkout(), tmp_path / "release")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY / name, source)
    today = cluster.images
    images = install(cluster, source)
    assert served_schema(cluster) != todays_schema
    yield images
    if cluster.images != today:
        install(cluster)


@pytest.mark.timeout(1200)
def test_the_round_goes_on_and_a_crash_moves_the_job_to_the_new_image(
    cluster, todays_schema, released
):
    job = ClusterJob(cluster, "veteran").create(
        cluster.shared_dir, training={"steps": 10**6}, output={"checkpointEverySeconds": 10**6}
    )
    members = job.trains(2, after_round=0).current.members

    today = install(cluster)
    assert served_schema(cluster) == todays_schema
    assert today.trainer != released.trainer
    step = job.status().current.step
    before = job.wait(
        "today's operator to hear of a new snapshot",
        lambda status: status.last_snapshot and status.last_snapshot.step > step,
    )
    assert (before.round, before.current.members) == (1, members)
    assert images_of(job.pods()) == {released.trainer.name}
    assert before.last_checkpoint is None, "all steps so far are only in the old agents' memory"

    os.kill(job.rank_pid(members[1].name), signal.SIGKILL)
    after = job.trains(2, after_round=1)
    assert (after.round, after.rounds[0].reason) == (2, "Crashed")
    assert (after.image, after.pinned_images["*"]) == (today.trainer.name, today.trainer.name)
    wait_for("the old pods to be gone", lambda: images_of(job.pods()) == {today.trainer.name})
    resumed = after.current.setup.resumed_from_step
    assert resumed >= after.current.known_snapshot.step >= before.last_snapshot.step

    job.patch(suspend=True)
    last = job.wait("the job to stop", lambda status: status.phase == "Suspended").last_checkpoint
    assert last.step > resumed
    assert column(job.spec, "step") == list(range(1, last.step + 1))
    job.kubectl("delete", "mptj", job.name)
