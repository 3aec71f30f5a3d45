"""Runs real rounds from a test: the agent in this process, and torchrun's ranks beneath it.

One fork server serves the whole session, so a round starts in about a second.
"""

import asyncio
import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import pytest

from mptj_api.protocol.down import Assignment, Remedies, Roster
from mptj_api.protocol.up import Report
from mptj_api.recovery.policy import Decision
from mptj_api.spec import JobSpec
from mptj_cli.run.local_job import LOOPBACK, LocalJob
from mptj_trainer.agent.processes import torchrun
from mptj_trainer.agent.worker import Worker
from mptj_trainer.stores.folders import Folder
from tests.cluster.machine.daemon import free_ports
from tests.trainer import plants

MICRO_LLAMA = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}

both_loggings = pytest.mark.parametrize(
    "log_every", [1, "default"], ids=["each-step-logged", "default-logging"], indirect=True
)
"""For tests of faults. At the default logging, most steps' results are unread at the fault."""


def merged(base, changes):
    """Nested changes over a dictionary. None removes a key."""
    result = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict):
            result[key] = merged(result.get(key, {}), value)
        elif value is None:
            result.pop(key, None)
        else:
            result[key] = value
    return result


def spec_fields(folder, cache, **changes):
    """A job of a few seconds. Its batch of 7 rows divides by no number of ranks but 1."""
    base = {
        "model": {"preset": "tiny", "config": MICRO_LLAMA},
        "data": {
            "train": [{"uri": "sample://python-docs"}],
            "sequenceLength": 16,
            "cacheUri": str(cache),
        },
        "training": {"steps": 8, "globalBatchSize": 7, "learningRate": 3e-3, "logEverySteps": 1},
        "precision": {"mode": "fp32"},
        "output": {"uri": str(folder)},
    }
    return merged(base, changes)


def from_folder(uri, **more):
    """`model` for `spec_fields`: pretrained weights in place of the preset."""
    return {"preset": None, "config": None, "uri": str(uri), **more}


def history(spec):
    output = Folder.at(spec.output.uri)
    lines = output.read("history.jsonl").splitlines() if output.exists("history.jsonl") else []
    return [json.loads(line) for line in lines]


def column(spec, key):
    return [line[key] for line in history(spec)]


def curve(spec):
    """All that must not depend on what befell the run."""
    keys = ("step", "loss", "eval_loss", "grad_norm", "learning_rate", "loss_scale", "tokens")
    return [tuple(line.get(key) for key in keys) for line in history(spec)]


def checkpoint_steps(spec):
    folder = Folder.at(spec.output.uri) / "checkpoints"
    return [int(n.split("-")[1]) for n in folder.names() if (folder / n).exists("manifest.json")]


def planting(planted):
    return mock.patch.object(torchrun, "launch", partial(plants.launch, planted))


@dataclass
class Run:
    """What a job did, as `mptj run` would have seen it."""

    events: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    job: LocalJob = None
    decision: Decision = None
    also_hears: Callable | None = None

    def hear(self, event):
        self.events.append(event)
        if self.also_hears:
            self.also_hears(event)

    def say(self, line):
        self.lines.append(line)

    def heard(self, name):
        return [getattr(event, name) for event in self.events if getattr(event, name)]

    @property
    def ending(self):
        return self.decision.cause.ending


def attempt(spec, *planted, ranks=1, device="cpu", hear=None):
    """Run a job to its end, whatever that is, through the recovery policy."""
    run = Run(also_hears=hear)
    run.job = LocalJob("test", "default", spec.but(gpus_per_worker=ranks), device, run)
    with planting(planted):
        run.decision = asyncio.run(run.job.run())
    return run


def train(spec, *planted, **options):
    """Run a job that must succeed in one round."""
    run = attempt(spec, *planted, **options)
    assert (run.decision.verdict, run.lines) == ("succeed", []), (run.lines, run.ending)
    return run


def play_round(spec: JobSpec, *planted, **options) -> list[Report]:
    """One round on several workers, with the operator's part played here."""
    with planting(planted):
        return asyncio.run(playing(spec, **options))


async def playing(
    spec: JobSpec,
    workers=1,
    ranks=1,
    job=None,
    number=1,
    remedies=None,
    device="cpu",
    name="test",
    hear=lambda _: None,
    snapshots=True,
    **more_of_roster,
) -> list[Report]:
    """Several workers take no snapshots here, as they share one address. Those of a `Crew` do."""
    snapshots &= spec.recovery.snapshots and workers == 1
    spec = spec.but(recovery=spec.recovery.but(snapshots=snapshots))
    assignment = Assignment.of(
        spec.but(gpus_per_worker=ranks),
        name=name,
        namespace="default",
        uid=job or uuid.uuid4().hex,
        device=device,
    )
    roster = Roster(
        round=number,
        size=workers,
        rank=0,
        lead_address=LOOPBACK,
        lead_port=free_ports(1)[0],
        remedies=remedies or Remedies(),
        **more_of_roster,
    )
    members = [Worker(assignment, hear) for _ in range(workers)]

    async def follow(rank, member):
        await member.follow(roster.but(rank=rank))
        await member.wait()
        ending = member.report.ending
        if ending.reason not in ("Completed", "Stopped") and not ending.echo:
            for peer in members:
                peer.abort()

    await asyncio.gather(*map(follow, range(workers), members))
    await asyncio.gather(*(member.logs.finish() for member in members))
    return [member.report for member in members]


def crash_and_resume(spec, *planted, ranks, then):
    """Kill a round once step 2 is saved, and finish at another size. Returns that second run."""
    spec = spec.but(output=spec.output.but(checkpoint_every_steps=2))
    kill = plants.fault_at(3, "SIGKILL")
    play_round(spec, kill, *planted, ranks=ranks, remedies=Remedies(unstaged_saves=True))
    run = train(spec, *planted, ranks=then)
    assert run.heard("setup")[0].resumed_from_step == 2
    return run
