"""Reductions on the hosts, on real gloo. The ranks are threads, except in the benchmark."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch._C._distributed_c10d import HashStore, _dump_fr_trace_json

from benchmarks.connections import CountingStore, open_sockets
from mptj_trainer.ranks.faults import classify
from mptj_trainer.ranks.host_group import FAN_IN, HostGroup, groups_of
from scripts.generate import ROOT


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def on_all(work, ranks):
    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(work, ranks))


def joined(size, local_size, stores=None):
    stores, timeout = stores or [HashStore()] * size, timedelta(seconds=60)

    def join(rank):
        return HostGroup(stores[rank], rank=rank, size=size, local_size=local_size, timeout=timeout)

    return on_all(join, range(size))


def recorded_collectives():
    """What an agent would add up, here over all ranks."""
    groups = json.loads(_dump_fr_trace_json(False, False)).get("pg_status", {}).values()
    return sum(int(group["last_enqueued_collective"]) for group in groups)


@pytest.mark.parametrize(("size", "local_size"), [(1, 1), (3, 1), (9, 1), (20, 10), (66, 1)])
def test_every_rank_gets_sums_maxima_and_all_tensors(size, local_size):
    groups = joined(size, local_size)

    def reduce(rank):
        both = groups[rank].begin_numbers([rank, 2**40], maxima=[rank, -1 - rank, rank == 2])
        maxima = groups[rank].begin_numbers((), maxima=[2**62 + rank])
        gathered = groups[rank].gather(torch.tensor([rank / 4, torch.inf]))
        return both(), maxima(), gathered.tolist()

    tensors = [[rank / 4, torch.inf] for rank in range(size)]
    both = [sum(range(size)), size * 2**40, size - 1, -1, size > 2]
    right = both, [2**62 + size - 1], tensors
    assert on_all(reduce, range(size)) == [right] * size


@pytest.mark.parametrize("size", [3, 10])
def test_each_rank_counts_a_reduction_once_whatever_its_place_in_the_tree(size):
    """Or the agent would take the rank with the fewest for the one that hung."""
    waits = []
    for group in (groups := joined(size, 1)):
        before = recorded_collectives()
        waits.append(group.begin_numbers([1]))
        assert recorded_collectives() == before + 1
    before = recorded_collectives()
    assert [wait() for wait in waits] == [[len(groups)]] * size
    assert recorded_collectives() == before


@pytest.mark.parametrize(("size", "dead"), [(3, 1), (12, 0), (12, 3), (12, 8), (12, 11)])
def test_a_death_is_an_echo_on_every_rank_of_a_tree_and_on_a_neighbour_in_a_ring(size, dead):
    groups = joined(size, 1)
    groups[dead] = None  # That closes its sockets.
    for _ in range(2):
        waits = [group.begin_numbers([1]) for group in groups if group]
        for wait in waits if size > FAN_IN else waits[:1]:
            with pytest.raises(RuntimeError, match="gloo") as raised:
                wait()
            assert classify(raised.value)[::2] == ("Crashed", True)


@pytest.mark.parametrize(
    ("size", "requests", "sockets"), [(4, 9, 16), (16, 22, 148), (64, 34, 640)]
)
def test_requests_and_sockets_grow_with_the_trees_depth(size, requests, sockets):
    """The busiest rank's requests, and all sockets. One gloo group of 64 takes 129 and 4,096."""
    store, before = HashStore(), open_sockets()
    groups = joined(size, min(size, 8), stores := [CountingStore(store) for _ in range(size)])
    assert len(groups) < open_sockets() - before <= sockets
    assert 0 < max(each.requests for each in stores) <= requests


def test_the_benchmark_counts_the_same_for_a_world_of_one_group():
    command = [sys.executable, "-m", "benchmarks.connections", "3"]
    table = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "| Sockets of the busiest rank, of 3 | 6 sockets |" in table
    assert table.count("| 1.000x |") == 4


def test_the_busiest_of_1024_ranks_has_22_neighbours():
    neighbours = [sum(len(group) - 1 for group in groups_of(r, 1024, 8)) for r in range(1024)]
    assert (max(neighbours), neighbours.count(7)) == (22, 896)
