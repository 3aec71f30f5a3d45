"""Plain files stand in for the devices. tests/e2e/test_rdma.py has real limits and the image."""

import resource

import pytest

from mptj_trainer.ranks import rdma


@pytest.fixture
def pod(tmp_path, monkeypatch):
    """The device file of a pod that has all that RDMA needs."""
    for name in ("NCCL_NET", "NCCL_IB_DISABLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(rdma, "_DEVICES", tmp_path)
    monkeypatch.setattr(rdma, "_ADAPTERS", tmp_path / "adapters")
    monkeypatch.setattr(rdma, "_VERBS_LIBRARY", None)  # The program itself, which always loads.
    (tmp_path / "uverbs0").touch()
    return tmp_path / "uverbs0"


def test_only_a_device_that_is_held_open_counts_as_rdma(pod):
    assert "uses none of the pod's RDMA devices" in rdma.why_on_sockets()
    with pod.open():
        assert rdma.why_on_sockets() == ""


def test_a_missing_device_or_library_is_named(pod, monkeypatch):
    monkeypatch.setattr(rdma, "_VERBS_LIBRARY", "libabsent.so.1")
    assert "The image has no libabsent.so.1" in rdma.why_on_sockets()
    pod.unlink()
    assert "resources.perWorker" in rdma.why_on_sockets()


@pytest.mark.parametrize(("driver", "needs_plugin"), [("efa", True), ("mlx5_core", False)])
def test_efa_without_its_plugin_is_sent_to_the_efa_image(pod, driver, needs_plugin):
    (device := pod.parent / "adapters/first/device").mkdir(parents=True)
    (pod.parent / driver).mkdir()
    (device / "driver").symlink_to(pod.parent / driver)
    assert ("trainer-efa" in rdma.why_on_sockets()) == needs_plugin


@pytest.mark.parametrize(("name", "value"), [("NCCL_NET", "Socket"), ("NCCL_IB_DISABLE", "1")])
def test_a_setting_that_turns_rdma_off_is_named(pod, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert rdma.why_on_sockets().startswith(f"{name} asks")


@pytest.mark.parametrize(
    ("hard", "network", "short"),
    [(2**23, "", True), (2**23, "IB", False), (2**30, "", False), (-1, "", False)],
)
def test_a_low_hard_limit_is_a_shortfall_unless_the_user_chose_the_network(
    pod, monkeypatch, hard, network, short
):
    limits = [(2**16, resource.RLIM_INFINITY if hard < 0 else hard)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    monkeypatch.setattr(rdma, "_may_lock_any", lambda: False)
    monkeypatch.setenv("NCCL_NET", network)
    assert ("only 8192 KiB" in rdma.locked_memory_shortfall()) == short
    assert limits[-1][0] == limits[0][1], "the soft limit is raised"
    pod.unlink()
    assert rdma.locked_memory_shortfall() == ""
