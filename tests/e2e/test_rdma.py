"""What lets a worker lock memory, in pods as the operator builds them. No RDMA device is real."""

import json
import re
import resource

import pytest
import yaml

from tests.cluster.images import REPOSITORY
from tests.cluster.machine.waiting import wait_for
from tests.e2e.jobs import PATIENCE_SECONDS
from tests.unit.operator.world import World, make_config, make_job

LIMIT = 2**15
"""Below any default, so that a pod can only have it from the runtime."""
LOOK = f"""
import ctypes, json, resource
from mptj_trainer.ranks import rdma

def can_lock(size):
    return ctypes.CDLL(None).mlock(ctypes.create_string_buffer(size), ctypes.c_size_t(size)) == 0

open("/dev/infiniband/uverbs0", "w").close()
soft = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, soft))
found = dict(limit=soft, small=can_lock({LIMIT // 4}), large=can_lock(2**24))
print(json.dumps(found | dict(shortfall=rdma.locked_memory_shortfall(), why=rdma.why_on_sockets())))
"""


def documented_template():
    blocks = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/install.md").read_text(), re.S)
    (values,) = (yaml.safe_load(block) for block in blocks if "IPC_LOCK" in block)
    return values["extraPools"][0]["podTemplate"]


@pytest.fixture
def look(cluster):
    """Runs LOOK in a worker's pod, on a node whose runtime has LIMIT."""
    node = cluster.nodes[0]
    runtime = cluster.runtime_pid(node)
    usual = resource.prlimit(runtime, resource.RLIMIT_MEMLOCK)
    resource.prlimit(runtime, resource.RLIMIT_MEMLOCK, (LIMIT, usual[1]))

    def run(name, template):
        pool = {"name": "cpu", "image": cluster.images.trainer.name, "podTemplate": template}
        job = make_job(pools=["cpu"], output={"uri": "s3://unused/run"})
        spec = World(job, make_config(pools=[pool])).reconcile().actions[0].body["spec"]
        (container,) = spec["containers"]
        container = {key: value for key, value in container.items() if not key.endswith("Probe")}
        container["command"] = ["python", "-c", LOOK]
        container["volumeMounts"] = [{"name": "tmp", "mountPath": "/dev/infiniband"}]
        spec |= {"nodeName": node, "containers": [container]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        cluster.kubectl("create", "-f", "-", input=json.dumps(pod))

        def has_ended():
            phase = cluster.get(f"/api/v1/namespaces/default/pods/{name}")["status"]["phase"]
            return phase in ("Succeeded", "Failed")

        wait_for("the pod's end", has_ended, PATIENCE_SECONDS)
        return json.loads(cluster.kubectl("logs", name).stdout)

    yield run
    resource.prlimit(runtime, resource.RLIMIT_MEMLOCK, usual)


def test_a_worker_has_the_runtimes_limit_whatever_capability_it_is_given(look):
    container = {"name": "trainer", "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}
    found = look("unprivileged", {"spec": {"containers": [container]}})

    assert (found["limit"], found["small"], found["large"]) == (LIMIT, True, False)
    assert "may lock only 32 KiB" in found["shortfall"]
    assert found["why"].startswith("NCCL uses none"), "the image's verbs library loads"


def test_the_documented_template_lifts_the_limit(look):
    found = look("as-documented", documented_template())

    assert (found["limit"], found["large"], found["shortfall"]) == (LIMIT, True, "")
