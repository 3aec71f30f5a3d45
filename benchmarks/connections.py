"""What a rank's groups on the hosts cost at a round's start: requests to the store, and sockets.

    python -m benchmarks.connections [RANKS ...]

benchmarks/README.md gives the method.
"""

import argparse
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, Store, TCPStore

from benchmarks.report import Result, machine, measure_all, publish
from mptj_trainer.ranks.host_group import HostGroup

_LOOPBACK = "127.0.0.1"
_TIMEOUT = timedelta(minutes=2)
_GPUS_PER_WORKER = 8
_GROUPS = ("loop", "snapshots")

Join = Callable[[Store, int, int], Callable[[torch.Tensor], object]]
"""Takes the store, the rank and the world's size. Returns a call that sums a tensor in place."""


@dataclass(frozen=True)
class Cost:
    """One rank's."""

    requests: int
    fetched_bytes: int
    sockets: int


class CountingStore(Store):
    """Passes on the calls that gloo makes, and counts them."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.requests = self.fetched_bytes = 0
        self._store = store

    def set(self, key: str, value: Any) -> None:
        self.requests += 1
        self._store.set(key, value)

    def wait(self, keys: list[str], timeout: timedelta = _TIMEOUT) -> None:
        self.requests += 1
        self._store.wait(keys, timeout)

    def get(self, key: str) -> bytes:
        value = self._store.get(key)
        self.requests += 1
        self.fetched_bytes += len(value)
        return value


def tree(store: Store, rank: int, size: int) -> Callable[[torch.Tensor], object]:
    local_size = min(size, _GPUS_PER_WORKER)
    group = HostGroup(store, rank=rank, size=size, local_size=local_size, timeout=_TIMEOUT)
    return lambda values: group.begin(values)()


def one_group(store: Store, rank: int, size: int) -> Callable[[torch.Tensor], object]:
    group: Any = ProcessGroupGloo(store, rank, size, _TIMEOUT)
    return lambda values: group.allreduce(values).wait()


def open_sockets() -> int:
    count = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # The listing's own descriptor is closed by now.
            count += str(descriptor.readlink()).startswith("socket:")
    return count


def _rank(join: Join, port: int, rank: int, size: int, parent: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store, before = CountingStore(TCPStore(_LOOPBACK, port, timeout=_TIMEOUT)), open_sockets()
    groups = [join(PrefixStore(name, store), rank, size) for name in _GROUPS]
    for add_up in groups:
        add_up(total := torch.tensor([rank]))
        assert int(total) == sum(range(size))
    parent.send(Cost(store.requests, store.fetched_bytes, open_sockets() - before))
    parent.recv()  # A rank that ended would close its peers' sockets.


def costs(join: Join, size: int) -> list[Cost]:
    """Each rank's cost of a round's two groups. The ranks are processes on loopback."""
    context = multiprocessing.get_context("forkserver")
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    server = TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    ranks, pipes = [], []
    try:
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_rank, args=(join, server.port, rank, size, theirs))
            process.start()
            theirs.close()
            ranks.append(process)
            pipes.append(ours)
        return [pipe.recv() for pipe in pipes]
    finally:
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()


def compare(size: int) -> Iterator[Result]:
    ours, theirs = costs(tree, size), costs(one_group, size)
    for what, field, total, unit in (
        ("Store requests of the busiest rank", "requests", max, "requests"),
        ("Sockets of the busiest rank", "sockets", max, "sockets"),
        ("Store requests of all ranks", "requests", sum, "requests"),
        ("Fetched by all ranks", "fetched_bytes", sum, "bytes"),
    ):
        own, other = (total(getattr(cost, field) for cost in side) for side in (ours, theirs))
        yield Result(f"{what}, of {size}", own, "gloo groups of all ranks", other, unit)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sizes", nargs="*", type=int, default=[4, 16, 64], metavar="RANKS")
    sizes = parser.parse_args().sizes
    if min(sizes) < 2:
        parser.error("a world needs at least 2 ranks to have any connection")
    multiprocessing.set_forkserver_preload([HostGroup.__module__])
    rows = measure_all({f"{size} ranks": partial(compare, size) for size in sizes})
    return publish(rows, machine("torch"))


if __name__ == "__main__":
    sys.exit(main())
