"""Checkpoints are written from snapshots, and later snapshots never change what is written."""

import filecmp
import threading

import pytest

from tests.trainer import plants
from tests.trainer.harness import checkpoint_steps, train
from tests.trainer.output.test_checkpoints import file_in, weights
from tests.trainer.snapshots.crew import at_any_cost, at_every_step
from tests.trainer.snapshots.test_faults import SHARD, killed_halfway, resumed
from tests.trainer.snapshots.test_limits import little_memory
from tests.trainer.training.flips import flip

CHECKPOINT = "mptj_trainer.output.checkpoints.checkpoint"
SNAPSHOTTER = "mptj_trainer.output.snapshots.snapshotter:Snapshotter"
JOB = {
    "training": {"steps": 16, "logEverySteps": None},
    "output": {"checkpointEverySteps": 8, "keepCheckpoints": 9},
}


@pytest.fixture(scope="module")
def staged(new_spec):
    """The same job with no snapshots."""
    spec = new_spec(**JOB, recovery={"snapshots": False})
    train(spec, ranks=2)
    return spec


def assert_same_checkpoints(spec, staged):
    for step in (8, 16):
        for name in ("shard-00000*", SHARD):
            assert filecmp.cmp(file_in(spec, step, name), file_in(staged, step, name), False)


@plants.plant
def no_room_for_a_copy(on_rank):
    def fits(original, *args):
        return plants.rank() != on_rank and original(*args)

    plants.around("mptj_trainer.loop.host_room:HostRoom.fits", fits)


@plants.plant
def never_staged():
    def stage(*_):
        raise AssertionError("a round with snapshots needs no staging")

    plants.around("mptj_trainer.output.checkpoints.checkpointer:Checkpointer.stage", stage)


@plants.plant
def not_committed(step):
    def commit(original, snapshotter, snapshot, *args):
        return snapshot.step != step and original(snapshotter, snapshot, *args)

    plants.around(f"{SNAPSHOTTER}._commit_manifest", commit)


@pytest.mark.parametrize(
    ("planted", "missing", "warnings"),
    [
        ((), set(), 0),
        ((no_room_for_a_copy(1),), set(), 1),
        ((no_room_for_a_copy(1), not_committed(8)), {8, 9, 10, 11, 12}, 1),
    ],
    ids=["room", "no-room", "no-room-and-uncommitted"],
)
def test_snapshots_leave_a_slow_checkpoint_as_it_was(new_spec, staged, planted, missing, warnings):
    spec, slow = new_spec(**JOB), plants.hold_saves_until_step(14)
    run = train(spec, at_every_step(), never_staged(), slow, *planted, ranks=2)
    assert_same_checkpoints(spec, staged)
    assert set(range(1, 13)) - {saved.step for saved in run.heard("snapshot")} == missing
    assert ["step 8 is slow to write" in each for each in run.heard("warning")] == [True] * warnings


def test_with_no_room_and_no_storage_a_fault_finds_a_whole_snapshot(new_crew, staged):
    hang = plants.slow(f"{CHECKPOINT}:write_shard", 3600, on_rank=1)
    crew = new_crew(at_every_step(), no_room_for_a_copy(1), **JOB)
    lead, other, new = crew.hire(3)
    copy = "mptj_trainer.output.snapshots.layout:ShardFile.copy"
    crew.play([lead, other], hang, killed_halfway(copy, 1, on_rank=0, after_calls=11))
    crew.lose(lead)
    assert checkpoint_steps(crew.spec) == []
    assert resumed(crew.play([other, new])) == (8, True), "step 11 was being overwritten"
    assert weights(crew.spec) == weights(staged)


def test_snapshots_that_give_way_leave_the_write_its_buffer(new_crew, staged):
    crew = new_crew(**JOB)
    workers = crew.hire(2)
    planted = tight_from_step(10), plants.hold_saves_until_step(14)
    assert "about to run out" in crew.play(workers, *at_any_cost(), *planted).snapshot_trouble
    assert [worker.holder.buffers.held_bytes for worker in workers] == [0, 0]
    assert_same_checkpoints(crew.spec, staged)


@plants.plant
def tight_from_step(step):
    def wrapper(original, loop, number, share):
        if number == step:
            little_memory("free_memory_bytes", on_rank=1)()
            loop.saving.snapshots._ask_at_update = 0
        assert number != step + 1 or not loop.saving.snapshots.on
        return original(loop, number, share)

    plants.around(plants.STEP, wrapper)


def test_a_snapshot_from_before_a_replay_is_not_written(new_spec, staged):
    spec = new_spec(**JOB)
    run = train(spec, at_every_step(), flip({8}, 1, "forward"), ranks=2)
    assert [each.step for each in run.heard("suspect")][:1] == [8]
    assert_same_checkpoints(spec, staged)


@plants.plant
def slow_snapshots_and_a_save_due_at(step):
    """The snapshot of the step before lasts until two steps later, unless training waits for it."""
    reached = threading.Event()

    def note_step(original, loop, number, share):
        if number == step - 1:
            loop.saving.snapshots.wait()
        if number == step:
            loop.saving.snapshots.take_now(step - 1, loop.saving.capture)
            loop.cadence._saved_at -= 10**6
        if number == step + 3:
            reached.set()
            loop.saving.snapshots.wait()
        return original(loop, number, share)

    def commit(original, snapshotter, snapshot, *args):
        assert snapshot.step != step - 1 or reached.wait(20), "training waited"
        return original(snapshotter, snapshot, *args)

    plants.around(plants.STEP, note_step)
    plants.around(f"{SNAPSHOTTER}._commit_manifest", commit)
    plants.around("mptj_trainer.loop.snapshots:Snapshots.after_step", lambda *_: None)


def test_a_save_by_time_is_put_off_while_a_snapshot_is_under_way(new_spec):
    spec = new_spec(training=JOB["training"])
    train(spec, slow_snapshots_and_a_save_due_at(4), ranks=2)
    assert checkpoint_steps(spec) == [6, 16]


@plants.plant
def snapshots_outlast(steps):
    """So the pace believes. Each is really over before the next step."""
    from mptj_trainer.output.snapshots.pace import Pace

    def wrapper(original, loop, number, share):
        loop.saving.snapshots.wait()
        return original(loop, number, share)

    Pace.steps_under_way = steps
    plants.around(plants.STEP, wrapper)


def test_no_snapshot_begins_that_a_checkpoint_would_wait_for(new_spec):
    run = train(new_spec(**JOB), *at_any_cost(), snapshots_outlast(2))
    assert [saved.step for saved in run.heard("snapshot")] == [*range(1, 6), *range(8, 14), 16]
