"""Scripts of a few lines, under the real agent and torchrun."""

import asyncio
import textwrap

from mptj_api.protocol.down import Assignment, Roster
from mptj_api.spec import AnyJobSpec
from mptj_cli.run.local_job import LOOPBACK
from mptj_trainer.agent.worker import Worker
from tests.cluster.machine.daemon import free_ports
from tests.trainer.harness import planting

PREAMBLE = """\
import os, signal, sys, time
from pathlib import Path
OUT, RANK = Path(os.environ["MPTJ_OUTPUT"]), int(os.environ["RANK"])
ROUND = int(os.environ["MPTJ_ROUND"])
def wait_for(*names):
    while not all((OUT / name).exists() for name in names):
        time.sleep(0.01)
"""


def script_spec(folder, text, args=None, **fields):
    (folder / "train.py").write_text(PREAMBLE + textwrap.dedent(text))
    script = {"path": str(folder / "train.py"), "args": args}
    return AnyJobSpec.model_validate(
        {"script": script, "output": {"uri": str(folder / "out")}} | fields
    )


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


def play(spec, direct, workers=2, ranks=1):
    """One round, whose operator is the coroutine `direct(workers)`. Returns the reports."""
    assignment = Assignment.of(
        spec.but(gpus_per_worker=ranks),
        name="test",
        namespace="default",
        uid="0123456789",
        device="cpu",
    )
    port = free_ports(1)[0]
    roster = Roster(round=1, size=workers, rank=0, lead_address=LOOPBACK, lead_port=port)

    async def round_():
        members = [Worker(assignment, lambda _: None) for _ in range(workers)]
        for rank, member in enumerate(members):
            await member.follow(roster.but(rank=rank))
        try:
            await direct(members)
            await until(lambda: not any(member.busy for member in members))
        finally:
            for member in members:
                member.abort()
            await asyncio.gather(*(member.wait() for member in members))
        return [member.report for member in members]

    with planting([]):
        return asyncio.run(round_())
