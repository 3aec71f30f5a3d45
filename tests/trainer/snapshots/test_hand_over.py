"""Planned changes go through memory, and memory is never the only copy for long."""

import asyncio
from pathlib import Path

import pytest

from mptj_trainer.agent import snapshot_holder
from mptj_trainer.ranks.channel import LEAVE
from tests.trainer import plants
from tests.trainer.harness import attempt, both_loggings, checkpoint_steps, column, curve, train
from tests.trainer.snapshots.crew import at_every_step, flip_a_bit
from tests.trainer.snapshots.test_faults import SHARD, resumed

CHECKPOINT = "mptj_trainer.output.checkpoints.checkpoint"
SAVES_HANG = (
    plants.slow(f"{CHECKPOINT}:write_shard", 3600),
    plants.slow(f"{CHECKPOINT}:copy_shard", 3600, on_rank=-1),
)


def test_scaling_down_loses_no_step_though_no_save_ever_ends(new_crew, calm):
    crew = new_crew(*SAVES_HANG, output={"checkpointEverySteps": 3})
    stayer, *leavers = workers = crew.hire(3)
    stopped = crew.play(workers, stop_at=4)
    assert (stopped.ending.reason, stopped.snapshot.step) == ("Stopped", stopped.step)

    leaving = [crew.in_background(worker.leave()) for worker in leavers]
    crew.wait_for(*(worker.holder._hurry.wait() for worker in leavers))
    report = crew.play([stayer], holders=leavers, stop_at=stopped.step + 2)
    assert resumed(report) == (stopped.step, True)
    crew.wait_for(*leaving)
    assert checkpoint_steps(crew.spec) == []
    assert column(crew.spec, "loss") == pytest.approx(column(calm, "loss")[: report.step], abs=1e-5)


@both_loggings
def test_an_eviction_loses_no_step_though_no_save_ever_ends(new_crew):
    crew = new_crew(*SAVES_HANG, output={"checkpointEverySteps": 3})
    evicted, other = workers = crew.hire(2)
    step = crew.play(workers, stop_at=4, stop=lambda: evicted.stop(LEAVE)).step
    crew.wait_for(evicted.leave())
    assert resumed(crew.play([other], stop_at=step + 2)) == (step, True)


@both_loggings
def test_an_evicted_worker_goes_at_once_and_the_last_one_writes_a_checkpoint(new_crew, calm):
    crew = new_crew()
    evicted, other = workers = crew.hire(2)
    step = crew.play(workers, stop_at=4, stop=lambda: evicted.stop(LEAVE)).step
    crew.wait_for(evicted.leave())
    assert checkpoint_steps(crew.spec) == []

    crew.wait_for(other.leave())
    assert checkpoint_steps(crew.spec) == [step] == [other.holder.stored.step]
    assert train(crew.spec, ranks=2).heard("setup")[0].resumed_from_step == step
    assert curve(crew.spec) == curve(calm)


@both_loggings
def test_if_all_workers_leave_the_round_itself_saves(new_crew):
    crew = new_crew()
    workers = crew.hire(2)
    report = crew.play(workers, stop_at=4, stop=lambda: [each.stop(LEAVE) for each in workers])
    assert checkpoint_steps(crew.spec) == [report.step] == [report.checkpoint.step]


@both_loggings
def test_idle_workers_store_their_snapshot_from_its_whole_copies(
    new_crew, calm, monkeypatch, s3, log_every
):
    output = {"uri": f"s3://runs/idle-{log_every}", "checkpointEverySteps": 4, "keepCheckpoints": 1}
    crew = new_crew(s3, at_every_step(), output=output)
    workers = crew.hire(3)
    monkeypatch.setattr(snapshot_holder, "IDLE_SECONDS", 1)
    crew.play(workers, plants.fault_at(6, "SIGKILL"))
    flip_a_bit(workers[1], SHARD)

    async def stored():
        while not all(worker.holder.stored for worker in workers):
            await asyncio.sleep(0.05)

    crew.wait_for(stored())
    assert checkpoint_steps(crew.spec) == [5]
    crew.lose(*workers)
    assert (resumed(crew.play(crew.hire(2))), crew.warnings()) == ((5, False), [])
    assert column(crew.spec, "loss") == pytest.approx(column(calm, "loss"), abs=1e-5)


@both_loggings
def test_a_job_that_fails_keeps_its_newest_snapshot(new_spec):
    spec = new_spec(recovery={"maxFailures": 0})
    run = attempt(spec, at_every_step(), plants.fault_at(6, "raise"))
    assert (run.decision.verdict, run.job.status.last_checkpoint.step) == ("fail", 5)
    assert [path.name for path in Path(spec.output.uri, "checkpoints").iterdir()] == [
        "step-00000005-fence-1-snapshot"
    ]


@plants.plant
def each_step_seems_to_take(seconds):
    def wrapper(original, loop, number, share):
        loop.cadence._saved_at -= seconds
        return original(loop, number, share)

    plants.around(plants.STEP, wrapper)


def test_the_time_to_a_checkpoint_adds_up_over_short_rounds(new_spec, tmp_path):
    spec = new_spec(training={"steps": 10}, output={"checkpointEverySeconds": 1000})
    crashes = [plants.fault_at(n, "SIGKILL", once=tmp_path / str(n)) for n in (4, 7)]
    attempt(spec, at_every_step(), each_step_seems_to_take(150), *crashes)
    assert len(checkpoint_steps(spec)) == 2, "no round trained for 1,000 s, but the run has"
