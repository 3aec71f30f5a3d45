import itertools

import pytest

from tests.api_server.harness import Harness
from tests.api_server.jobs import Tenant
from tests.api_server.kubelet import CONTROLLER_MANAGER_FLAGS
from tests.api_server.kueue import Kueue
from tests.cluster.control_plane import ControlPlane

# `ending` and `exit` keep their defaults: short ones would cut workers off on a busy machine.
# There the scheduler also takes seconds to try a pod again, and `placement` must outlast that.
VALUES = {
    "timing": {"placement": 6, "unreachable": 1, "poll": 0.3, "progress": 0.5, "lease": 7},
    "gpus": [{"name": "own", "memoryGib": 24, "bf16Tflops": 100}],
    "extraPools": [
        {
            "name": "zonal",
            "gpu": "own",
            "topologyKey": "topology.kubernetes.io/zone",
            "nodeSelectorTerms": [{"matchExpressions": [{"key": "own", "operator": "Exists"}]}],
        }
    ],
}
_numbers = itertools.count()


@pytest.fixture(scope="package")
def harness(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plane")
    with (
        ControlPlane(folder, qps=200, controller_manager_flags=CONTROLLER_MANAGER_FLAGS) as plane,
        Harness(plane, VALUES).running() as harness,
    ):
        yield harness


@pytest.fixture
def tenant(harness):
    tenant = Tenant(harness, f"t{next(_numbers)}")
    harness.add_namespace(tenant.namespace)
    logged = len(harness.operator.daemon.log.read_text())
    yield tenant
    tenant.clear()
    assert "Traceback" not in harness.operator.daemon.log.read_text()[logged:]


@pytest.fixture
def reinstall(harness):
    """Upgrade the release and restart the operator, and put both back after the test."""

    def upgrade(**values):
        harness.install(**values)
        harness.restart_operator()

    yield upgrade
    upgrade()


@pytest.fixture(scope="module")
def release_for_kueue(harness):
    harness.install(gangScheduler="kueue")
    harness.restart_operator()
    yield
    harness.install()
    harness.restart_operator()


@pytest.fixture
def kueue(harness, release_for_kueue, tenant):
    with Kueue(harness, tenant.namespace).running() as kueue:
        yield kueue
