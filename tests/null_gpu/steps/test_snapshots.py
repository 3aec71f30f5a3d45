"""Snapshots at 8B: the host waits for nothing more, and their memory is the plan's."""

import pytest

from mptj_api.sizing import host
from mptj_cli.plan import model_shape
from tests.null_gpu import jobs
from tests.null_gpu.full_size import run_steps
from tests.trainer import plants
from tests.trainer.snapshots.crew import at_any_cost


@plants.plant
def among_like_peers(folder):
    """Their shards are as large as this rank's, and come at once. The host is a GPU node's."""
    snapshots, cgroups = "mptj_trainer.output.snapshots", "mptj_trainer.ranks.cgroups"

    def step(original, loop, *args):
        original(loop, *args)
        loop.saving.snapshots.wait()  # So that all its work is counted with this step.
        is_committed = loop.saving.snapshots._snapshotter.attempt.result().committed
        plants.record(folder, [is_committed, loop.saving.snapshots._buffers.held_bytes])

    plants.around(plants.STEP, step)
    plants.around(
        f"{snapshots}.snapshotter:Snapshotter._gather",
        lambda _, snapshotter, number: [number] * snapshotter._spread.shards,
    )
    plants.around("mptj_trainer.snapshot_buffers.holders:Holders.read_into", lambda *_: None)
    for function in ("host_memory_bytes", "free_memory_bytes"):
        plants.around(f"{cgroups}:{function}", lambda _: 2**41)


def test_a_snapshot_adds_no_wait_to_a_step_and_takes_the_planned_memory(tmp_path):
    spec = jobs.llama(tmp_path, "8b", 128)
    (folder := tmp_path / "snapshots").mkdir()
    planted = *at_any_cost(), among_like_peers(folder)
    measured = run_steps(spec, tmp_path, *planted, steps=3, snapshots=True)
    committed, held = zip(*plants.recorded(folder), strict=True)
    assert committed == (False, True, True)
    assert [step["host_waits"] for step in measured.steps[1:]] == [0, 0]

    shape, ranks = model_shape(spec), spec.gpus_per_worker
    planned = (host.staged_bytes(spec, shape) + host.snapshot_memory_bytes(spec, shape)) / ranks
    assert held[-1] == pytest.approx(planned, rel=0.01)
    pinned = planned / 2  # There is no staging, and mirrors are not pinned.
    assert measured.steady["pinned_bytes"] == pytest.approx(pinned, rel=0.02)
