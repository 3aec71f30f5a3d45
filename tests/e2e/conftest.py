import os
from collections.abc import Iterator

import pytest

from tests.cluster.local_cluster import LocalCluster
from tests.cluster.machine import host, processes


@pytest.fixture(scope="session")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[LocalCluster]:
    """A cluster of the tests' own, apart from any that `make cluster-up` has started."""
    if obstacle := host.obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"The local cluster {obstacle}.")
    with LocalCluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running
    assert not processes.using(running.state_dir), "these processes outlived the cluster"
