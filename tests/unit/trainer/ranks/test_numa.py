"""Which CPUs a rank is bound to, on a machine of two NUMA nodes with four GPUs each."""

import os
from types import SimpleNamespace

import pytest
import torch

from mptj_trainer.ranks import numa

NODES = ["0-15,32-47\n", "16-31,48-63\n"]
FIRST, SECOND = {*range(16), *range(32, 48)}, {*range(16, 32), *range(48, 64)}


@pytest.fixture
def bound(tmp_path, monkeypatch):
    """Binds a rank, and gives the CPUs of its main thread, or None if that was left alone."""

    def properties(index):
        return SimpleNamespace(pci_domain_id=0, pci_bus_id=0xA0 + index, pci_device_id=0)

    def bind(rank, ranks, allowed=FIRST | SECOND, nodes=NODES, needs_all_cpus=False):
        for index in range(4 * len(nodes)):
            (device := tmp_path / f"0000:a{index}:00.0").mkdir()
            (device / "local_cpulist").write_text(nodes[index // 4])
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        numa.bind(rank, ranks, needs_all_cpus=needs_all_cpus)
        return threads.get(os.getpid())

    threads = {}
    monkeypatch.setattr(numa, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(os, "sched_setaffinity", threads.__setitem__)
    return bind


@pytest.mark.parametrize(
    ("rank", "ranks", "options", "cpus"),
    [
        (0, 8, {}, FIRST),
        (7, 8, {}, SECOND),
        (0, 1, {}, FIRST),
        (7, 8, {"needs_all_cpus": True}, SECOND),
        (0, 1, {"needs_all_cpus": True}, None),
        (0, 8, {"allowed": range(8, 24)}, set(range(8, 16))),
        (0, 8, {"allowed": range(14, 32)}, None),
        (0, 8, {"allowed": SECOND}, None),
        (0, 1, {"nodes": ["0-63\n"]}, None),
        (0, 1, {"nodes": ["\n"]}, None),
        (0, 1, {"nodes": []}, None),
    ],
)
def test_a_rank_is_bound_only_where_it_keeps_enough_cpus(bound, rank, ranks, options, cpus):
    assert bound(rank, ranks, **options) == cpus


def test_a_kernel_that_refuses_is_no_error(bound, monkeypatch):
    asked = []

    def refuse(_thread, cpus):
        asked.append(cpus)
        raise PermissionError

    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    bound(0, 8)
    assert asked == [FIRST]
