"""The command of an elastic torchrun's pod, which restarts its rank in place.

    python -m elastic_worker ASSIGNMENT MIN:MAX STORE_HOST

torchrun imports the trainer once and forks each rank, so its restarts are as warm as the agent's.
It then runs this file as the rank's script.
"""

import os
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from plain_worker import resolve

from mptj_api.protocol.down import Assignment, Roster
from mptj_trainer.ranks.channel import Launch, RankEvent

STORE_PORT = 29400
TIMEOUTS = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
"""The least that work. With two attempts, a node that begins a round takes itself for dead."""


def wait_for_port(address: str, port: int) -> None:
    """torch backs off for seconds between tries. The agent spares its ranks that too."""
    while True:
        with suppress(OSError), socket.create_connection((address, port), timeout=5):
            return
        time.sleep(0.05)


def exit_on_ending(listener: socket.socket) -> None:
    """All that is left of the agent: a rank that fails exits, so that torchrun restarts it."""
    for line in listener.accept()[0].makefile():
        if ending := RankEvent.model_validate_json(line).ending:
            print(ending, flush=True)
            os._exit(1)


def run_rank(assignment: str) -> None:
    from torch.distributed import TCPStore

    from mptj_trainer.training import rank

    folder, env = Path(tempfile.mkdtemp()), os.environ
    roster = Roster(
        round=1,  # Each restart puts up a higher fence all the same.
        size=int(env["WORLD_SIZE"]),
        rank=int(env["RANK"]),
        lead_address=env["MASTER_ADDR"],
        lead_port=int(env["MASTER_PORT"]),
    )
    launch = Launch(
        assignment=Assignment.model_validate_json(assignment),
        roster=roster,
        entry=rank.__file__,
        socket_path=str(folder / "agent"),
    )
    (folder / "launch.json").write_text(launch.to_json())
    listener = socket.create_server(launch.socket_path, family=socket.AF_UNIX)
    threading.Thread(target=exit_on_ending, args=(listener,), daemon=True).start()
    lead = roster.lead_address, roster.lead_port
    if roster.rank:
        wait_for_port(*lead)
    else:
        _store = TCPStore(*lead, is_master=True, wait_for_workers=False)
    rank.main(folder / "launch.json")


def run_torchrun(assignment: str, nodes: str, store_host: str) -> None:
    planted = import_module("sitecustomize")
    planted.mark("told")
    import_module("mptj_trainer.training.preload")
    import_module("mptj_trainer.training.rank")
    from torch.distributed import run
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

    planted.before(LocalElasticAgent, "_rendezvous", lambda *_: planted.mark("ended"))
    planted.before(LocalElasticAgent, "_start_workers", lambda *_: planted.mark("decided"))
    # Otherwise a restart's ranks would find the keys of those before them.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    own, store = resolve(socket.gethostname()), resolve(store_host)
    if own != store:
        wait_for_port(store, STORE_PORT)
    arguments = [
        f"--nnodes={nodes}",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={store}:{STORE_PORT}",
        f"--rdzv-conf=is_host={own == store},{TIMEOUTS}",
        f"--local-addr={own}",
        "--max-restarts=1000",
        "--monitor-interval=0.05",
        "--start-method=fork",
        "--run-path",
    ]
    run.main([*arguments, __file__, assignment])


if __name__ == "__main__":
    if "RANK" in os.environ:
        run_rank(*sys.argv[1:])
    else:
        run_torchrun(*sys.argv[1:])
