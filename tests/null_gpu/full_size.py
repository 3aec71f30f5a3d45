"""A few steps of a job at its real size, with one process as rank 0 of all its ranks.

The agent, the round and the loop are the real ones. The peers are not there: the null GPU's NCCL
needs none, and what ranks do together on their hosts is answered as if they were all alike.
"""

import math
import os
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

from mptj_api import names
from mptj_api.errors import BadInputError
from mptj_api.protocol.down import Assignment
from mptj_api.protocol.figures import Setup
from mptj_api.sizing.hardware import GIB
from mptj_api.sizing.memory import USABLE_SHARE, Deployment
from mptj_api.sizing.search import fastest
from mptj_cli.plan import model_shape
from tests.null_gpu.device import counters, even_routing, null_gpu
from tests.null_gpu.pinning import pinned_at_once, untouched_staging
from tests.trainer import plants
from tests.trainer.harness import attempt
from tests.trainer.plants import around, plant, record

PASSES = 2
"""A step is cut to so many: the second already holds the gradients of the first."""
OVERHEAD_MIB = 3072
"""An allowance for what a real card loses to its context, and to NCCL's and cuDNN's buffers."""
H100_BYTES = 81_079 * 2**20
SMALLEST_CARD_BYTES = 40 * GIB
_ENOUGH = "measured"


@plant
def rank_zero_of(spec, without, snapshots):
    ranks = spec.workers * spec.gpus_per_worker
    import_module("torch.testing._internal.distributed.fake_pg")  # Registers that backend.
    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(ranks)  # Or it waits for further roots.

    def world(original, *args, **options):
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(spec.gpus_per_worker))
        original(*args, **options)

    def round_(original, self, assignment, roster, *args):
        identity = assignment.model_dump(include={"name", "namespace", "uid", "device"})
        with_snapshots = spec.but(recovery=spec.recovery.but(snapshots=snapshots))
        assignment = Assignment.of(with_snapshots, **identity).but(gpu=assignment.gpu)
        remedies = roster.remedies.but(without=list(without))
        roster = roster.but(size=spec.workers, remedies=remedies)
        if snapshots:
            peers = [roster.lead_address] * spec.workers
            roster = roster.but(peers=peers, snapshot_port=names.SNAPSHOT_PORT, mirrored_peers=[1])
        original(self, assignment, roster, *args)

    around("mptj_trainer.ranks.world:World.__init__", world)
    around("mptj_trainer.training.round:Round.__init__", round_)
    around(
        "torch.distributed:init_process_group",
        lambda original, _backend, **options: original("cpu:fake,cuda:nccl", **options),
    )
    around("mptj_trainer.ranks.host_group:groups_of", lambda *_: ())
    around(
        "mptj_trainer.ranks.host_group:HostGroup.begin_numbers",
        lambda _original, _group, sums, maxima=(): lambda: [*sums, *maxima],
    )
    around("mptj_trainer.ranks.world:World.first_error", lambda _original, _world, message: message)
    around("mptj_trainer.data:prepare", lambda real, *a, **k: real(*a, **k | {"parts": 1}))
    # Weights would be made on the host, for minutes, and then vanish.
    around("mptj_trainer.parallel.weights:initialize", lambda *_: None)
    around("mptj_trainer.parallel.weights:Pretrained.load", lambda *_: None)
    around("mptj_trainer.parallel.weights:Pretrained._hash", lambda *_, **__: 0)
    around("mptj_trainer.step.feed:Share.passes", lambda original, *args: original(*args)[:PASSES])
    even_routing()()


@plant
def measure(folder, steps):
    """Record each whole turn of the loop, from one step's start to the next one's."""
    turns = []

    def totals():
        compiler = torch._dynamo.utils.counters
        return dict(counters()) | {
            "graphs": compiler["stats"]["unique_graphs"],
            "graph_breaks": compiler["graph_break"].total(),
            "cache_bypasses": compiler["aot_autograd"]["autograd_cache_bypass"]
            + compiler["inductor"]["fxgraph_cache_bypass"],
            "flushes": torch.cuda.memory_stats()["num_alloc_retries"],
        }

    def step(original, *args, **kwargs):
        # The self-check compiles the first step's graphs, so those count from the round's start.
        turns.append(totals() if turns else totals() | {"graphs": 0})
        if len(turns) > 1:
            now, before = turns[-1], turns[-2]
            record(
                folder,
                {name: now[name] - before[name] for name in (*counters(), "graphs", "flushes")}
                | {name: now[name] for name in ("pinned_bytes", "graph_breaks", "cache_bypasses")}
                | {"allocated": torch.cuda.max_memory_allocated()}
                | {"reserved": torch.cuda.max_memory_reserved()},
            )
        if len(turns) > steps:
            raise BadInputError(_ENOUGH)
        return original(*args, **kwargs)

    around("mptj_trainer.step.stepper:Stepper.train", step)


@dataclass(frozen=True)
class Measured:
    setup: Setup
    pass_seconds: float
    steps: list[dict[str, int]]
    """Counts are of that step. Memory, graph breaks and bypasses are the most so far."""

    @property
    def steady(self):
        """The first step compiles, and the host waits for it."""
        return self.steps[-1]


def run_steps(spec, folder: Path, *planted, steps=2, without=(), snapshots=False, **settings):
    """Anything that ends the round early, such as running out of memory, fails the test."""
    run = attempt(
        spec.but(
            workers=1, sharding=spec.sharding.but(context_parallel=None, expert_parallel=None)
        ),
        null_gpu(**{"overhead_mib": OVERHEAD_MIB} | settings),
        rank_zero_of(spec, without, snapshots),
        measure(folder, steps),
        pinned_at_once(),
        untouched_staging(),
        *planted,
        device="cuda",
    )
    assert (run.lines, run.ending.message) == ([], _ENOUGH), (run.lines, run.ending)
    return Measured(run.heard("setup")[0], run.heard("pass_seconds")[0], plants.recorded(folder))


def run_as_planned(
    spec, folder, *, packed=False, mode=None, without=(), flushes=False, planted=(), **settings
):
    """Run on the smallest card that the plan accepts for what it would choose on an H100."""
    mode, shape = mode or spec.precision.mode, model_shape(spec)
    shape = replace(shape, has_mlps=shape.experts is None)
    plan, choice = fastest(
        Deployment(
            spec, shape, mode, spec.workers, H100_BYTES, packed=packed, without=frozenset(without)
        )
    )
    assert choice.fits
    card = max(choice.footprint.reserved / USABLE_SHARE, SMALLEST_CARD_BYTES)
    measured = run_steps(
        spec, folder, *planted, mib=math.ceil(card / 2**20), without=without, **settings
    )
    setup, steady = measured.setup, measured.steady
    peaks = steady["allocated"] / GIB, choice.footprint.total / GIB
    print("{}: the peak is {:.1f} GiB, and the plan's {:.1f}".format(setup.layout, *peaks))
    assert (setup.precision, setup.micro_batch_size) == (mode, choice.micro_batch_size)
    assert (setup.layout, setup.recomputed_blocks) == (plan.layout.widths, choice.recomputed_blocks)
    assert choice.footprint.total == pytest.approx(steady["allocated"], rel=0.1)
    assert steady["cache_bypasses"] == 0
    assert flushes or [step["flushes"] for step in measured.steps] == [0, 0]
    return plan, measured
