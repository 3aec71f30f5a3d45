"""Running a peer under torchrun's launcher, with no agent, from the trainer's own fork server.

So both sides have the same libraries, allocator and single thread a rank.
"""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.workload import Workload
from mptj_cli.run.local_job import LOOPBACK
from mptj_trainer.agent.processes import fork_server


class PeerError(Exception):
    """A peer's rank failed."""


def run_peer(
    name: str, workload: Workload, *more: Any, timeout_seconds: float = 600
) -> list[float]:
    """Call the function of that name in `peers` on every rank, and return the lead's result."""
    fork_server.warm_up()
    context = multiprocessing.get_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="mptj-benchmark-", ignore_cleanup_errors=True) as logs:
        launcher = context.Process(target=_launch, args=(sender, logs, name, workload, *more))
        launcher.start()
        sender.close()
        try:
            if not receiver.poll(timeout_seconds):
                raise TimeoutError(f"not done in {timeout_seconds:.0f} s")
            result = receiver.recv()
        finally:
            launcher.kill()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(launcher.pid, signal.SIGKILL)
            launcher.join()
    if isinstance(result, PeerError):
        raise result
    return result


def _launch(results: Connection, logs: str, name: str, workload: Workload, *more: Any) -> None:
    from torch.distributed import TCPStore
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    os.setsid()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    # torchrun finds this store. Its own would listen on every address.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    cold = workload.device == "cuda" and import_module("torch").cuda._is_in_bad_fork()
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=workload.ranks,
        run_id=name,
        rdzv_backend="static",
        rdzv_endpoint=f"{LOOPBACK}:{store.port}",
        rdzv_configs={"rank": 0},
        max_restarts=0,
        start_method="spawn" if cold else "fork",
        logs_specs=DefaultLogsSpecs(logs),
    )
    peer = getattr(import_module("benchmarks.peers"), name)
    try:
        results.send(elastic_launch(config, peer)(workload, *more)[0])
    except ChildFailedError as error:
        print(error, file=sys.stderr, flush=True)
        message = error.get_first_failure()[1].message
        results.send(PeerError(message["message"] if isinstance(message, dict) else message))
