import os

import pytest

from tests.null_gpu.environment import ACTIVE

# That tier needs a library preloaded and another torch, so it has a pytest run of its own.
collect_ignore = [] if ACTIVE in os.environ else ["null_gpu"]

# These tiers mostly wait for Kubernetes, and the rest mostly compute.
WAITING_TIERS = ("tests/e2e/", "tests/api_server/")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two lanes for `pytest -n 2 --dist loadgroup`, so that each tier starts its servers once."""
    for item in items:
        lane = "cluster" if item.nodeid.startswith(WAITING_TIERS) else "ranks"
        item.add_marker(pytest.mark.xdist_group(lane))
