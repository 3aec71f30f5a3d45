"""What is imported before a job's first round."""

import importlib.util
import os
import subprocess
import sys

import pytest

from mptj_api.protocol.down import Assignment
from mptj_trainer.agent.processes import fork_server
from tests.unit.operator.world import make_job


@pytest.mark.parametrize(
    ("device", "output", "modules"),
    [
        ("cpu", "pvc://runs/s3://x", []),
        ("cpu", "s3://runs/job", ["s3fs"]),
        ("cuda", "gs://runs/job", ["gcsfs", "torch._inductor.compile_fx"]),
    ],
)
def test_a_job_gets_its_stores_clients_and_on_gpus_the_compiler(device, output, modules):
    spec = make_job(output={"uri": output}).spec
    assignment = Assignment.of(spec, name="job", namespace="team", uid="1", device=device)
    assert fork_server.modules_for(assignment.to_json()) == modules
    assert all(map(importlib.util.find_spec, modules))  # The server passes over a wrong name.


AS_TORCH_IS_IMPORTED = """
import os, sys
os.sched_getaffinity = lambda _: set(range(int(sys.argv[1])))
def hook(event, arguments):
    if event == "import" and arguments[0] == "torch":
        os._exit(int(os.environ["TORCHINDUCTOR_COMPILE_THREADS"]))
sys.addaudithook(hook)
import mptj_trainer.training.preload
"""


@pytest.mark.parametrize(("cpus", "asked", "processes"), [(96, "", 4), (2, "", 2), (96, "16", 16)])
def test_a_rank_has_few_compile_processes_unless_the_user_asks(monkeypatch, cpus, asked, processes):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", asked)
    environment = {name: value for name, value in os.environ.items() if value}
    command = [sys.executable, "-c", AS_TORCH_IS_IMPORTED, str(cpus)]
    assert subprocess.run(command, env=environment).returncode == processes
