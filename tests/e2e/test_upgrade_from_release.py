"""A job that the last release began, under today's operator and CRD."""

import os
import shutil
import signal

import pytest

from mptj_api import names
from tests.cluster.images import REPOSITORY
from tests.cluster.local_cluster import OPERATOR_NAMESPACE
from tests.cluster.machine.waiting import wait_for
from tests.compatibility import release
from tests.e2e.jobs import ClusterJob
from tests.trainer.harness import column


def operator_images(cluster):
    images = "-o=jsonpath={.items[*].spec.containers[*].image}"
    return set(cluster.kubectl("get", "pods", "-n", OPERATOR_NAMESPACE, images).stdout.split())


def has_todays_crd(cluster):
    crd = cluster.kubectl("get", "crd", f"{names.PLURAL}.{names.GROUP}", "-o=json").stdout
    return '"outdatedImage"' in crd


def install(cluster, *source):
    cluster.reload(*source)
    wanted = {cluster.images.operator.name}
    wait_for("the earlier operator to be gone", lambda: operator_images(cluster) == wanted)
    return cluster.images


@pytest.fixture
def released(cluster, tmp_path):
    """The release's code and chart. Today's dependencies spare its images an install of torch."""
    source = shutil.copytree(release.checkout(), tmp_path / "release")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY / name, source)
    today = cluster.images
    yield install(cluster, source)
    if cluster.images != today:
        install(cluster)


def images_of(job):
    return {pod["spec"]["containers"][0]["image"] for pod in job.pods()}


@pytest.mark.timeout(1200)
def test_the_round_goes_on_and_a_crash_moves_the_job_to_the_new_image(cluster, released):
    assert not has_todays_crd(cluster)
    job = ClusterJob(cluster, "veteran").create(
        cluster.shared_dir, training={"steps": 10**6}, output={"checkpointEverySeconds": 10**6}
    )
    members = job.trains(2, after_round=0).current.members

    today = install(cluster)
    assert (has_todays_crd(cluster), today.trainer == released.trainer) == (True, False)
    step = job.status().current.step
    before = job.wait(
        "today's operator to hear of a new snapshot",
        lambda status: status.last_snapshot and status.last_snapshot.step > step,
    )
    assert (before.round, before.current.members) == (1, members)
    assert images_of(job) == {released.trainer.name}
    assert before.last_checkpoint is None, "all steps so far are only in the old agents' memory"

    os.kill(job.rank_pid(members[1].name), signal.SIGKILL)
    after = job.trains(2, after_round=1)
    assert (after.round, after.rounds[0].reason) == (2, "Crashed")
    assert (after.image, after.pinned_images["*"]) == (today.trainer.name, today.trainer.name)
    wait_for("the old pods to be gone", lambda: images_of(job) == {today.trainer.name})
    resumed = after.current.setup.resumed_from_step
    assert resumed >= after.current.known_snapshot.step >= before.last_snapshot.step

    job.patch(suspend=True)
    last = job.wait("the job to stop", lambda status: status.phase == "Suspended").last_checkpoint
    assert last.step > resumed
    assert column(job.spec, "step") == list(range(1, last.step + 1))
    job.kubectl("delete", "mptj", job.name)
