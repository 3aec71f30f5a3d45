"""Snapshots give way where memory is short or their port is closed, and say why."""

import socket
import threading
from concurrent.futures import Future

import pytest

from mptj_api.sizing.hardware import GIB
from mptj_trainer.loop.host_room import HostRoom
from mptj_trainer.ranks import cgroups
from tests.trainer import plants
from tests.trainer.harness import checkpoint_steps, curve
from tests.trainer.snapshots.crew import at_any_cost, at_every_step
from tests.trainer.snapshots.test_faults import resumed

CGROUPS = "mptj_trainer.ranks.cgroups"
STAGE = "mptj_trainer.output.checkpoints.checkpointer:Checkpointer.stage"
SNAPSHOTTER = "mptj_trainer.output.snapshots.snapshotter:Snapshotter"


@plants.plant
def little_memory(function, on_rank, after_calls=0):
    calls = iter(range(10**9))

    def wrapper(original):
        is_short = plants.rank() == on_rank and next(calls) >= after_calls
        return GIB // 100 if is_short else original()

    plants.around(f"{CGROUPS}:{function}", wrapper)


@plants.plant
def held_at(target, folder):
    all_buffers = []

    def round_(original, *args):
        all_buffers.append(args[-1])
        original(*args)

    def measure(original, *args):
        plants.record(folder, all_buffers[0].held_bytes)
        return original(*args)

    plants.around("mptj_trainer.training.round:Round.__init__", round_)
    plants.around(target, measure)


@plants.plant
def record_costs(folder):
    """Each step waits for the snapshot before it, so that every snapshot's cost is counted."""

    def step(original, loop, *args):
        loop.saving.snapshots.wait()
        original(loop, *args)

    def finish(original, pace, cost, seconds):
        plants.record(folder, cost)
        original(pace, cost, seconds)

    plants.around(plants.STEP, step)
    plants.around("mptj_trainer.output.snapshots.pace:Pace.finish", finish)


@plants.plant
def late_buffers():
    """The buffers are allocated only once a resumed round's first snapshot has begun."""
    begun = threading.Event()

    def make_room(original, *args):
        assert begun.wait(60)
        return original(*args)

    plants.around(f"{SNAPSHOTTER}._make_room", make_room)
    plants.around(f"{SNAPSHOTTER}.begin", lambda original, *args: original(*args) or begun.set())


def test_the_wait_for_their_memory_does_not_slow_their_pace(new_crew, tmp_path):
    crew = new_crew()
    crew.play(workers := crew.hire(1), at_every_step(), plants.fault_at(4, "SIGKILL"))
    crew.play(workers, *at_any_cost(), late_buffers(), record_costs(tmp_path))
    first, second, *_ = plants.recorded(tmp_path)
    assert first is None
    assert second > 0


@plants.plant
def never_pinned():
    def init(original, shard, *args):
        original(shard, *args)
        shard.pinning = Future()

    plants.around("mptj_trainer.output.checkpoints.host_shard:HostShard.__init__", init)


def test_a_copy_to_memory_that_is_yet_to_be_pinned_does_not_slow_their_pace(new_crew, tmp_path):
    crew = new_crew(*at_any_cost(), never_pinned(), record_costs(tmp_path))
    crew.play(crew.hire(1))
    assert set(plants.recorded(tmp_path)) == {None}


def test_a_round_that_resumes_keeps_the_pages_that_it_will_fill(new_crew, calm, tmp_path):
    crew = new_crew(at_every_step())
    workers = crew.hire(2)
    crew.play(workers, plants.fault_at(4, "SIGKILL"))
    held = workers[0].holder.buffers.held_bytes
    report = crew.play(workers, held_at(f"{SNAPSHOTTER}.__init__", tmp_path))
    assert plants.recorded(tmp_path, of_rank=0) == [pytest.approx(held, rel=0.05)]
    assert (resumed(report), curve(crew.spec)) == ((3, True), curve(calm))


def test_the_parts_of_a_broken_snapshot_are_freed_before_more_memory_is_taken(new_crew, tmp_path):
    crew = new_crew(at_every_step())
    first, *others = crew.hire(3)
    crew.play([first, *others], plants.fault_at(3, "SIGKILL"))
    crew.lose(*others)
    assert first.holder.buffers.held_bytes
    crew.play([first], held_at("mptj_trainer.training.assembly:Assembly.build", tmp_path))
    assert plants.recorded(tmp_path) == [0]


def test_a_round_with_no_room_saves_what_it_loaded_and_frees_the_memory(new_crew, calm, tmp_path):
    crew = new_crew(at_every_step())
    workers = crew.hire(2)
    crew.play(workers, plants.fault_at(4, "SIGKILL"))
    report = crew.play(
        workers,
        little_memory("host_memory_bytes", on_rank=1, after_calls=1),
        held_at(STAGE, tmp_path),
    )
    assert plants.recorded(tmp_path) == [0, 0]
    assert (resumed(report), report.snapshot) == ((3, True), None)
    assert "Raise the memory limit or add workers" in report.snapshot_trouble
    assert [worker.holder.buffers.held_bytes for worker in workers] == [0, 0]
    assert (checkpoint_steps(crew.spec), curve(crew.spec)) == ([3, 16], curve(calm))


def test_a_round_with_no_room_keeps_only_the_snapshot_while_it_saves(new_crew, tmp_path):
    crew = new_crew(at_every_step())
    crew.play(workers := crew.hire(1), plants.fault_at(4, "SIGKILL"))
    both = workers[0].holder.buffers.held_bytes
    short = little_memory("host_memory_bytes", on_rank=0, after_calls=1)
    crew.play(workers, short, held_at(STAGE.replace("stage", "save"), tmp_path))
    assert plants.recorded(tmp_path)[0] == pytest.approx(both / 2, rel=0.05)


def test_pages_that_are_reused_need_no_further_room(monkeypatch):
    monkeypatch.setattr(cgroups, "host_memory_bytes", lambda: 9 * GIB)
    monkeypatch.setattr(cgroups, "free_memory_bytes", lambda: GIB)
    room = HostRoom(planned_bytes=0, ranks=1)
    assert room.shortfall(8 * GIB, held=8 * GIB, kept=4 * GIB) == ""
    assert "need 10.0 GiB" in room.shortfall(8 * GIB, held=12 * GIB, kept=6 * GIB)
    assert "4.9 GiB are to spare" in room.shortfall(8 * GIB, held=4 * GIB, kept=4 * GIB)


def test_they_give_their_memory_back_before_it_runs_out(new_crew, calm, tmp_path):
    crew = new_crew()
    workers = crew.hire(2)
    short = little_memory("free_memory_bytes", on_rank=1, after_calls=3)
    report = crew.play(workers, short, held_at(STAGE, tmp_path))
    assert plants.recorded(tmp_path) == [0, 0], "checkpoints are staged in their place"
    assert "about to run out of memory" in report.snapshot_trouble
    assert [worker.holder.buffers.held_bytes for worker in workers] == [0, 0]
    assert curve(crew.spec) == curve(calm)


def test_with_no_mirror_they_serve_for_a_crash_and_a_stop_writes_a_checkpoint(new_crew):
    crew = new_crew(at_every_step())
    lead, _ = workers = crew.hire(2)
    with socket.socket() as squatter:
        squatter.bind(("127.0.0.3", crew.port))
        report = crew.play(workers, stop_at=7)
    assert f"127.0.0.3 gives no shard at port {crew.port}" in lead.report.snapshot_trouble
    assert report.snapshot.step == report.checkpoint.step == report.step
