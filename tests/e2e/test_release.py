"""`make release` with buildah, and its chart on the cluster with no value set.

The registry and the nodes start with the layers of the cluster's own images, as they would after an
earlier release. A version of its own gives this release new layers of mptj's code, which must
travel. Moving torch's layer too would take minutes.
"""

import shlex

import pytest

from tests.cluster import demo
from tests.cluster.checkout import copy_checkout, make_release, programs_folder
from tests.cluster.images import offline_buildah
from tests.cluster.local_cluster import OPERATOR_NAMESPACE
from tests.cluster.machine.waiting import wait_for
from tests.cluster.registry import Registry
from tests.e2e.jobs import PATIENCE_SECONDS, ClusterJob, operator_pods

VERSION = "99.0.0"


def uninstall(cluster):
    cluster.helm("uninstall", "mptj", "--namespace", OPERATOR_NAMESPACE, "--ignore-not-found")
    wait_for("the operator to be gone", lambda: not operator_pods(cluster), PATIENCE_SECONDS)


@pytest.fixture
def registry(cluster, tmp_path):
    with Registry(tmp_path / "registry") as running:
        for node in cluster.nodes:
            running.serve(node, cluster.enter(node))
        running.hold("team/mptj-operator", cluster.images.operator.blobs()[2:])
        running.hold("team/mptj-trainer", cluster.images.trainer.blobs()[2:])
        yield running


@pytest.fixture
def without_operator(cluster):
    uninstall(cluster)
    yield
    uninstall(cluster)
    cluster.reload()


@pytest.mark.timeout(1200)
@pytest.mark.usefixtures("without_operator")
def test_the_released_chart_installs_with_no_value_and_trains(cluster, registry, tmp_path):
    checkout = copy_checkout(tmp_path / "checkout", VERSION)
    programs = programs_folder(tmp_path / "bin")
    settings = {"REGISTRY": f"{registry.address}/team", "PLAIN_HTTP": "1"}
    with offline_buildah(programs / "buildah", registry.address) as flags:
        released = make_release(checkout, programs, BUILD_FLAGS=shlex.join(flags), **settings)
    assert released.returncode == 0, released.stdout + released.stderr

    helm, *install = shlex.split(released.stdout.splitlines()[-1])
    assert (helm, install[2]) == ("helm", f"oci://{registry.address}/team/mptj")
    cluster.helm(*install)
    values = cluster.helm("get", "values", "mptj", "--namespace", OPERATOR_NAMESPACE, "-ojson")
    assert values.stdout.strip() in ("null", "{}")
    assert demo.on_cluster(cluster) == 0

    job = ClusterJob(cluster, "quickstart")
    assert job.status().phase == "Succeeded"
    assert (cluster.shared_dir / "quickstart/model/config.json").exists()
    for target, pods in {"operator": operator_pods(cluster), "trainer": job.pods()}.items():
        repository = f"team/mptj-{target}"
        own_code = registry.manifest(repository, VERSION)["layers"][-1]["digest"]
        assert len(pods) == 2
        for spec in (pod["spec"] for pod in pods):
            assert spec["containers"][0]["image"] == f"{registry.address}/{repository}:{VERSION}"
            assert own_code in registry.blobs_sent(spec["nodeName"], repository)
    job.kubectl("delete", "mptj", job.name)

    again = make_release(checkout, programs, **settings)
    assert again.returncode
    for name in ("mptj-operator", "mptj-trainer", "mptj"):
        assert f"/team/{name}:{VERSION}" in again.stderr.partition("already has")[2]
