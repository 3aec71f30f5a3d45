"""The command of a plain Indexed Job's pod: one round of the trainer, which saves on SIGTERM.

    python -m plain_worker ASSIGNMENT ROUND WORKERS LEAD_HOST

It starts torchrun as the agent does, so it imports torch once where the `torchrun` command would
import it twice.
"""

import asyncio
import os
import signal
import socket
import sys
import time

from mptj_api.protocol.down import Assignment, Roster, lead_port
from mptj_trainer.agent.processes import fork_server
from mptj_trainer.agent.worker import Worker

DNS_SECONDS = 120


def resolve(host: str) -> str:
    deadline = time.monotonic() + DNS_SECONDS
    while True:
        try:
            return socket.gethostbyname(host)
        except socket.gaierror:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


async def train(assignment: Assignment, roster: Roster) -> None:
    worker = Worker(assignment, lambda _: None)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.stop)
    await worker.follow(roster)
    await worker.wait()
    print(worker.report.ending, flush=True)


def main(assignment: str, number: str, workers: str, lead_host: str) -> int:
    fork_server.warm_up()
    roster = Roster(
        round=int(number),
        size=int(workers),
        rank=int(os.environ["JOB_COMPLETION_INDEX"]),
        lead_address=resolve(lead_host),
        lead_port=lead_port(int(number)),
    )
    asyncio.run(train(Assignment.model_validate_json(assignment), roster))
    return 1  # The run is longer than the benchmark, so every end is an interruption.


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
