"""Users' own scripts on the local cluster."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

from mptj_api import names
from tests.cluster.local_cluster import SHARED_CLAIM
from tests.cluster.machine.waiting import wait_for
from tests.e2e.jobs import PATIENCE_SECONDS, ClusterJob

pytestmark = pytest.mark.background


def submit(cluster, name, **fields):
    shutil.copy(Path(__file__).with_name("user_scripts.py"), cluster.shared_dir / f"run_{name}.py")
    spec = {
        "workers": 2,
        "pools": ["cpu"],
        "script": {"path": f"pvc://{SHARED_CLAIM}/run_{name}.py", "args": [name]},
        "output": {"uri": f"pvc://{SHARED_CLAIM}/{name}"},
    }
    head = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": name}}
    job = ClusterJob(cluster, name)
    job.kubectl("apply", "-f", "-", input=json.dumps(head | {"spec": spec | fields}))
    return job, cluster.shared_dir / name


def test_a_plain_ddp_script_finishes_across_two_nodes_after_a_killed_rank(cluster):
    job, output = submit(cluster, "ddp")
    status = job.wait("a checkpoint", lambda s: s.current and (output / "state.pt").exists())
    members = status.current.members
    assert {member.node for member in members} == set(cluster.nodes)
    os.kill(job.rank_pid(members[1].name), signal.SIGKILL)
    status = job.wait("a second round", lambda status: status.round == 2)
    assert status.current.members == members
    (output / "hurry").touch()
    killed, last = job.wait("success", lambda status: status.phase == "Succeeded").rounds
    assert (killed.message, killed.worker) == ("Rank 1 was killed by SIGKILL.", members[1].name)
    assert (killed.steps_lost, last.reason) == (0, "Completed")
    step, weights = torch.load(output / "state.pt")
    assert (step, weights["weight"].tolist()) == (400, [pytest.approx([1] * 4, abs=1e-3)])


def test_a_hugging_face_script_is_scaled_evicted_and_frozen_and_finishes(cluster):
    job, output = submit(cluster, "trainer", workers=1)
    job.trains(1, after_round=0)
    job.kubectl("scale", "mptj", job.name, "--replicas=2")
    job.evict(job.trains(2, after_round=1).current.members[0].name)
    status = job.trains(2, after_round=2)
    for name, holds in (("loss", "> 0"), ("loss_scale", "== 1024"), ("tokens_per_second", "> 0")):
        query = f'mptj_{name}{{training_job="trainer"}} {holds}'
        wait_for(query, lambda query=query: cluster.query(query), PATIENCE_SECONDS)
    job.freeze_rank(status.current.members[1].name)
    (output / "hurry").touch()
    status = job.wait("success", lambda status: status.phase == "Succeeded")

    assert [each.reason for each in status.rounds] == ["Scaled", "Evicted", "Stalled", "Completed"]
    assert [each.steps_lost for each in status.rounds[:2]] == [0, 0]
    taken = [tuple(map(int, line.split())) for line in (output / "steps").read_text().splitlines()]
    planned = [step for number, step in taken if number <= 3]
    assert planned == list(range(1, len(planned) + 1))
    assert (taken[-1], status.progress.step) == ((4, 600), 600)
    assert len(taken) - 600 <= 10
    assert 0 < status.goodput(status.completion_time) < 1


def test_an_image_without_mptj_fails_with_the_line_to_add(cluster):
    """Python's -S hides the installed packages."""
    container = {"name": names.CONTAINER, "command": ["python", "-S", "-m", "mptj_trainer.agent"]}
    job, _ = submit(cluster, "bare", workers=1, podTemplate={"spec": {"containers": [container]}})
    status = job.wait("the job to fail", lambda status: status.phase == "Failed")
    (failed,) = (condition for condition in status.conditions if condition.type == "Failed")
    assert failed.reason == "BadInput"
    assert re.search(r"RUN --mount=from=\S*mptj-trainer:\w+,source=/opt/mptj,", failed.message)
