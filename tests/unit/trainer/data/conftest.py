import pytest

from mptj_trainer.data.cache import shards
from tests.unit.trainer.data.support import Workspace


@pytest.fixture
def work(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "LEAST_SHARD_BYTES", 2048)
