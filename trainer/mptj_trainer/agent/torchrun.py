"""Starting torchrun for a round, warm: forked from a server that has already imported torch."""

import logging
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import socket
import time
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from mptj_api.protocol import Optimisation, Roster
from mptj_trainer.agent.stderr_tail import send_stderr_to
from mptj_trainer.ranks.channel import LAUNCHER, Channel, Launch
from mptj_trainer.ranks.faults import RankDiedError, ending_for

_RANK_SCRIPT = Path(__file__).parents[1] / "training" / "rank.py"
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["mptj_trainer.training.preload"])


def warm_up() -> None:
    """Begin the imports, so that they overlap the wait for a roster. Returns at once."""
    multiprocessing.forkserver.ensure_running()


def wait_until_warm() -> None:
    """Block until the imports are over. If they failed, the first round says so."""
    with suppress(OSError, EOFError):
        process = _context.Process(name="trial")
        process.start()
        process.join()


def start(launch_file: Path) -> BaseProcess:
    """Fork the launcher, which leads a process group with its ranks. Blocks on the imports."""
    process = _context.Process(target=launch, args=(launch_file,), name="torchrun")
    process.start()
    return process


def launch(launch_file: Path) -> None:
    """The launcher's process. Only here is torch imported, which the fork server has done."""
    os.setsid()
    try:
        plan = Launch.model_validate_json(launch_file.read_text())
        channel = Channel(plan.socket_path, LAUNCHER)
        send_stderr_to(plan.stderr_path)
    except OSError:
        return  # The round was given up during the imports.
    try:
        _torchrun(plan, launch_file)
    except Exception as error:
        channel.send(ending=ending_for(_explain(error), plan.roster.round))
    os._exit(0)


def _torchrun(plan: Launch, launch_file: Path) -> None:
    torch, torchrun = import_module("torch"), import_module("torch.distributed.run")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    roster, spec = plan.roster, plan.assignment.job_spec()
    patience = 2 * spec.recovery.startup_timeout_seconds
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
        "--monitor-interval=0.05",
        f"--log-dir={launch_file.parent}",
        f"--start-method={'spawn' if cold else 'fork'}",
        "--run-path",
        str(_RANK_SCRIPT),
        str(launch_file),
    ]
    if roster.rank:
        _wait_for_lead(roster)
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
    while True:
        try:
            socket.create_connection((roster.lead_address, roster.lead_port), timeout=5).close()
        except OSError:
            time.sleep(0.05)
        else:
            return


def _explain(error: Exception) -> Exception:
    """torchrun's `ChildFailedError` knows how a rank died that could not say so itself."""
    if not hasattr(error, "get_first_failure"):
        return error
    rank, failure = error.get_first_failure()
    how = f"exited with code {failure.exitcode}"
    if failure.exitcode < 0:
        how = f"was killed by {signal.Signals(-failure.exitcode).name}"
    return RankDiedError(f"Rank {rank} {how}.")
