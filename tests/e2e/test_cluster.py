"""The local cluster and the images are what the other end-to-end tests take them for."""

import json
import socket
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.cluster.local_cluster import SHARED_CLAIM, LocalCluster
from tests.cluster.machine.waiting import wait_for

NAMESPACE = "cluster-check"
PORT = 8000


def file_server(name: str, node: str, image: str) -> dict[str, object]:
    """A pod that serves the shared claim over HTTP, confined as our own pods are."""
    container = {
        "name": "main",
        "image": image,
        "command": ["python", "-m", "http.server", str(PORT), "--directory", "/shared"],
        "readinessProbe": {"tcpSocket": {"port": PORT}, "periodSeconds": 1},
        "securityContext": {"readOnlyRootFilesystem": True, "runAsNonRoot": True},
        "volumeMounts": [
            {"name": "shared", "mountPath": "/shared"},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "nodeName": node,
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": [
                {"name": "shared", "persistentVolumeClaim": {"claimName": SHARED_CLAIM}},
                {"name": "tmp", "emptyDir": {}},
            ],
        },
    }


@pytest.fixture(scope="module")
def claim(cluster: LocalCluster) -> Iterator[Path]:
    """The folder shared by two pods on two nodes: `operator` and `trainer`, after their images."""
    cluster.kubectl("create", "namespace", NAMESPACE)
    folder = cluster.create_shared_claim(NAMESPACE)
    kubectl = ("--namespace", NAMESPACE)
    cluster.kubectl(*kubectl, "wait", "--for=create", "serviceaccount/default")
    for name, node in zip(("operator", "trainer"), cluster.nodes, strict=True):
        pod = file_server(name, node, getattr(cluster.images, name).name)
        cluster.kubectl(*kubectl, "create", "-f", "-", input=json.dumps(pod))
    cluster.kubectl(*kubectl, "expose", "pod", "operator", f"--port={PORT}")
    cluster.kubectl(*kubectl, "wait", "--for=condition=Ready", "pod", "--all", "--timeout=120s")
    yield folder
    cluster.kubectl("delete", "namespace", NAMESPACE, "--wait=false")


pytestmark = pytest.mark.usefixtures("claim")


def python(cluster: LocalCluster, pod: str, code: str) -> str:
    return cluster.kubectl("exec", "-n", NAMESPACE, pod, "--", "python", "-c", code).stdout.strip()


def test_pods_on_both_nodes_share_the_claim_and_reach_each_other(
    cluster: LocalCluster, claim: Path
) -> None:
    python(cluster, "trainer", "open('/shared/note', 'w').write('hello')")
    fetch = (
        "from urllib.request import urlopen\n"
        f"try: print(urlopen('http://operator:{PORT}/note', timeout=5).read().decode())\n"
        "except OSError: pass"
    )

    assert wait_for("the Service to answer", lambda: python(cluster, "trainer", fetch)) == "hello"
    assert (claim / "note").stat().st_uid == 65532


@pytest.mark.parametrize(("pod", "has_torch"), [("operator", False), ("trainer", True)])
def test_only_the_trainer_has_torch_and_neither_is_root(
    cluster: LocalCluster, pod: str, has_torch: bool
) -> None:
    code = (
        "import getpass, importlib.util, os\n"
        "print(os.getuid(), getpass.getuser(), bool(importlib.util.find_spec('torch')))"
    )

    assert python(cluster, pod, code) == f"65532 mptj {has_torch}"


def test_imports_find_their_bytecode_in_the_image(cluster: LocalCluster) -> None:
    code = (
        "from importlib.machinery import SourceFileLoader as Loader\n"
        "compiled, original = [], Loader.source_to_code\n"
        "Loader.source_to_code = lambda *a, **k: compiled.append(a[2]) or original(*a, **k)\n"
        "import asyncio, mptj_api.spec, pyarrow\n"
        "print(compiled)"
    )

    assert python(cluster, "trainer", code) == "[]"


def test_the_host_sees_none_of_its_mounts_or_interfaces(cluster: LocalCluster) -> None:
    assert str(cluster.state_dir) not in Path("/proc/self/mountinfo").read_text()
    assert not {name for _, name in socket.if_nameindex()} & {"switch", *cluster.nodes}
