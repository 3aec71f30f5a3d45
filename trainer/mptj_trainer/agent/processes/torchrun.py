"""Starting torchrun for a round, warm: forked from a server that has already imported torch."""

import logging
import os
import socket
import time
from datetime import timedelta
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from mptj_api.protocol.down import Optimisation, Roster
from mptj_trainer.agent.processes import fork_server
from mptj_trainer.agent.processes.streams import STDERR, STDOUT, redirect
from mptj_trainer.ranks import strays
from mptj_trainer.ranks.channel import LAUNCHER, NEWCOMERS_KEY, STORE_PREFIX, Channel, Launch
from mptj_trainer.ranks.faults import RankDiedError, ending_for, how_it_ended
from mptj_trainer.snapshot_buffers.holders import Holders

_PACKAGE = Path(__file__).parents[2]
_SPARE_SECONDS = 7 * 24 * 3600
"""The agent keeps the time, and its startup timeout may be raised while torchrun waits."""


def start(launch_file: Path) -> BaseProcess:
    """Fork the launcher, which leads a process group with its ranks. Blocks on the imports."""
    process = fork_server.context.Process(target=launch, args=(launch_file,), name="torchrun")
    process.start()
    return process


def launch(launch_file: Path) -> None:
    """The launcher's process. Only here is torch imported, which the fork server has done.

    Between rounds, it writes a snapshot to storage instead.
    """
    os.setsid()
    strays.adopt_orphans()
    try:
        plan = Launch.model_validate_json(launch_file.read_text())
        channel = Channel(plan.socket_path, LAUNCHER)
        for stream in () if plan.to_store else (STDOUT, STDERR):
            redirect(stream, plan.pipe_path(stream))
    except OSError:
        return  # The round was given up during the imports.
    try:
        if plan.to_store and plan.buffers:
            rescue = import_module("mptj_trainer.output.snapshots.rescue").rescue
            holders = Holders(plan.buffers, plan.roster)
            channel.send(checkpoint=rescue(plan.assignment, holders, plan.to_store, channel))
        else:
            _torchrun(plan, launch_file)
    except Exception as error:
        channel.send(ending=ending_for(_explain(error), plan.roster.round))
    killed = strays.kill(os.getpid())
    while strays.any_left(killed):  # Once this process is gone, the agent can't find them.
        time.sleep(0.005)
    os._exit(0)


def _torchrun(plan: Launch, launch_file: Path) -> None:
    torch, torchrun = import_module("torch"), import_module("torch.distributed.run")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    roster, spec = plan.roster, plan.assignment.any_spec()
    patience = 2 * spec.recovery.startup_timeout_seconds + _SPARE_SECONDS
    # If some import started CUDA after all, forked ranks could not use it: start them cold.
    cold = plan.assignment.device == "cuda" and torch.cuda._is_in_bad_fork()
    cold |= Optimisation.WARM_FORK in roster.remedies.without
    store = _serve_store(torch, roster, patience) if roster.rank == 0 else None
    address = f"[{roster.lead_address}]" if ":" in roster.lead_address else roster.lead_address
    arguments = [
        f"--nnodes={roster.size}",
        f"--node-rank={roster.rank}",
        f"--nproc-per-node={spec.gpus_per_worker}",
        "--rdzv-backend=static",
        f"--rdzv-endpoint={address}:{roster.lead_port}",
        f"--rdzv-conf=timeout={patience}",
        "--max-restarts=0",
        "--monitor-interval=0.02",
        f"--log-dir={launch_file.parent}",
        f"--start-method={'spawn' if cold else 'fork'}",
        "--run-path",
        str(_PACKAGE / ("script" if spec.script else "training") / "rank.py"),
        str(launch_file),
    ]
    if roster.rank:
        _wait_for_lead(roster)
    if spec.recovery.preflight and plan.preflight_seconds is None and not spec.script:
        _ask_for_preflight(torch, roster, patience)
    os.environ.pop("TORCH_ELASTIC_WORKER_IDENTICAL", None)  # It would not wait for the others.
    torchrun.run(torchrun.parse_args(arguments))
    del store


def _serve_store(torch: Any, roster: Roster, patience: int) -> object:
    """Listen on the lead's address alone. torchrun finds this store; its own listens everywhere."""
    family = socket.AF_INET6 if ":" in roster.lead_address else socket.AF_INET
    listener = socket.create_server((roster.lead_address, roster.lead_port), family=family)
    return torch.distributed.TCPStore(
        roster.lead_address,
        roster.lead_port,
        is_master=True,
        timeout=timedelta(seconds=patience),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _wait_for_lead(roster: Roster) -> None:
    """torch backs off for seconds between tries, which would be most of a warm start."""
    pause = 0.005
    while True:
        try:
            socket.create_connection((roster.lead_address, roster.lead_port), timeout=5).close()
        except OSError:
            time.sleep(pause)
            pause = min(1.5 * pause, 0.05)
        else:
            return


def _ask_for_preflight(torch: Any, roster: Roster, patience: int) -> None:
    """torchrun starts no rank until all launchers have come, so all ranks find the same list."""
    store = torch.distributed.TCPStore(
        roster.lead_address, roster.lead_port, timeout=timedelta(seconds=patience)
    )
    store = torch.distributed.PrefixStore(STORE_PREFIX, store)
    store.append(NEWCOMERS_KEY, f"{roster.rank} ")
    store.get(NEWCOMERS_KEY)  # `append` waits for no answer.


def _explain(error: Exception) -> Exception:
    """torchrun's `ChildFailedError` knows how a rank died that could not say so itself."""
    if not hasattr(error, "get_first_failure"):
        return error
    rank, failure = error.get_first_failure()
    return RankDiedError(f"Rank {rank} {how_it_ended(failure.exitcode)}.")
