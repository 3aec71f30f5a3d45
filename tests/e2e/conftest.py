"""The tests' cluster, their order, and which of them overlap.

With `--numprocesses 2 --dist loadgroup`, each of the two processes has a cluster of its own.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cluster.local_cluster import LocalCluster
from tests.cluster.machine import host, processes

VALUES = {
    # The tests hear of steps sooner. Every timeout keeps its default.
    "timing": {"poll": 1, "progress": 2},
    # A lone rank would take every core, and on a busy machine its threads spin for each other.
    "extraPools": [{"name": "cpu", "env": [{"name": "OMP_NUM_THREADS", "value": "1"}]}],
}
FIRST_CLUSTER = ("test_upgrade_from_release", "test_survival", "test_layouts")
"""Half of the tier's time. The upgrade is first, so that the old operator meets no newer job."""
HARMLESS = (
    "test_bad_input",
    "test_cluster",
    "test_compiled",
    "test_other_tenants",
    "test_quickstart",
    "test_rdma",
    "test_scripts",
)
"""These leave the nodes and the operator alone, so they overlap. Any other test runs by itself."""
THREADS = 4
_OUTCOMES = pytest.StashKey[dict]()


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "background: takes only `cluster`, and runs in a thread beside harmless tests"
    )


def _is_in_background(item):
    return item.get_closest_marker("background") is not None


def _turn(item):
    if item.path.stem in FIRST_CLUSTER:
        return 0, FIRST_CLUSTER.index(item.path.stem)
    return (1, _is_in_background(item)) if item.path.stem in HARMLESS else (2, 0)


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in its own hook.
def pytest_collection_modifyitems(items):
    places = [n for n, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    for place, item in zip(places, sorted((items[n] for n in places), key=_turn), strict=True):
        group = "first" if item.path.stem in FIRST_CLUSTER else "second"
        item.add_marker(pytest.mark.xdist_group(f"{group}-cluster"))
        items[place] = item


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A cluster of the tests' own, apart from any that `make cluster-up` has started."""
    if obstacle := host.obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"The local cluster {obstacle}.")
    with LocalCluster(tmp_path_factory.mktemp("cluster"), values=VALUES) as running:
        yield running
    assert not processes.using(running.state_dir), "these processes outlived the cluster"


@pytest.fixture(scope="session")
def background(request, cluster):
    """Start every selected test that is marked `background`."""
    pool, tests = ThreadPoolExecutor(THREADS), filter(_is_in_background, request.session.items)
    request.session.stash[_OUTCOMES] = {test: pool.submit(test.obj, cluster) for test in tests}
    yield
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture(scope="module", autouse=True)
def _overlap(request):
    if request.path.stem in HARMLESS:
        request.getfixturevalue("background")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """In a background test's turn, wait for its thread and raise what the thread raised."""
    if not _is_in_background(pyfuncitem):
        return None
    pyfuncitem.session.stash[_OUTCOMES][pyfuncitem].result()
    return True
