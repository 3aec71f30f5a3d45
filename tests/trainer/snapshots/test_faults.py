"""Whatever ends a round, the next goes on from the newest snapshot that is whole."""

import os
import random
import signal
import threading

import pytest

from mptj_api.protocol.figures import Saved
from tests.trainer import plants
from tests.trainer.harness import (
    attempt,
    both_loggings,
    checkpoint_steps,
    column,
    curve,
    play_round,
    train,
)
from tests.trainer.snapshots.crew import at_any_cost, at_every_step, flip_a_bit

SHARD = "shard-00001.safetensors"


def resumed(report):
    return report.setup.resumed_from_step, report.setup.from_snapshot


def test_each_snapshot_is_progress_and_the_run_is_the_same_bit_for_bit(new_spec, tmp_path):
    """Most steps are not logged, so their results are still unread when the snapshot is taken."""
    changes = {
        "training": {"steps": 12, "logEverySteps": 4, "spikes": "ignore"},
        "precision": {"mode": "fp16", "lossScale": {"dynamic": False, "initial": 128}},
        "recovery": {"maxFailures": 1},
    }
    calm, spec, overflow = new_spec(**changes), new_spec(**changes), plants.overflow({2, 6})
    train(calm, overflow)
    crashes = [plants.fault_at(n, "SIGKILL", once=tmp_path / str(n)) for n in (4, 7, 9)]
    run = attempt(spec, at_every_step(), overflow, *crashes)
    assert run.decision.verdict == "succeed"
    assert [setup.resumed_from_step for setup in run.heard("setup")] == [0, 3, 6, 8]
    assert (curve(spec), checkpoint_steps(spec)) == (curve(calm), [12])
    assert column(spec, "skipped_steps") == column(calm, "skipped_steps")


@both_loggings
def test_a_lost_worker_is_read_from_its_mirror_and_the_history_on_a_bucket_has_no_gap(
    new_crew, calm, s3, log_every
):
    crew = new_crew(s3, at_every_step(), output={"uri": f"s3://runs/lost-lead-{log_every}"})
    lead, other, new, newer = crew.hire(4)
    crew.play([lead, other], plants.fault_at(6, "SIGKILL"))
    assert column(crew.spec, "step") == [], "the lines must be in memory alone"
    crew.lose(lead)
    assert resumed(crew.play([other, new], plants.fault_at(10, "SIGKILL"))) == (5, True)
    crew.lose(other)
    assert resumed(crew.play([new, newer, *crew.hire(1)])) == (9, True)
    on_two_ranks = sum(step < 10 for step in column(calm, "step"))
    assert curve(crew.spec)[:on_two_ranks] == curve(calm)[:on_two_ranks]
    assert column(crew.spec, "step") == column(calm, "step")
    assert column(crew.spec, "loss") == pytest.approx(column(calm, "loss"), abs=1e-5)


@pytest.mark.parametrize("strategy", ["hybrid", "none"])
@both_loggings
def test_where_each_worker_has_the_whole_model_any_one_is_enough(new_crew, calm, strategy):
    changes = {"sharding": {"strategy": strategy}, "output": {"checkpointEverySteps": 2}}
    crew = new_crew(at_every_step(), ranks=2, **changes)
    lead, other = crew.hire(2)
    crew.play([lead, other], plants.fault_at(4, "SIGKILL"))
    assert len(other.holder.buffers.labels()) == 2 * 3, "two of each rank's part and the manifest"
    crew.lose(lead)
    assert resumed(crew.play([other], plants.fault_at(4, "SIGKILL"))) == (3, True)
    crew.lose(other)
    assert resumed(crew.play(crew.hire(1))) == (2, False), "the lead alone wrote that checkpoint"
    assert column(crew.spec, "loss") == pytest.approx(column(calm, "loss"), abs=1e-5)


@both_loggings
def test_without_a_shard_and_its_mirror_the_round_says_so_and_uses_the_checkpoint(new_crew):
    crew = new_crew(at_every_step(), output={"checkpointEverySteps": 4})
    first, second, third = crew.hire(3)
    crew.play([first, second, third], plants.fault_at(7, "SIGKILL"))
    crew.lose(second, third)
    assert resumed(crew.play([first], plants.fault_at(7, "SIGKILL"))) == (4, False)
    (warning,) = crew.warnings()
    assert "snapshot of step 6 is not whole" in warning
    assert "checkpoint of step 4" in warning

    crew.lose(first)
    crew.play(crew.hire(1), last_snapshot=Saved(step=6, time=0))
    assert crew.warnings() == [warning], "status alone knows of it"


@both_loggings
def test_a_flipped_bit_is_caught_and_costs_nothing_unless_the_mirror_has_one_too(new_crew, calm):
    crew = new_crew(at_every_step())
    lead, other = workers = crew.hire(2)
    crew.play(workers, plants.fault_at(4, "SIGKILL"))
    flip_a_bit(other, SHARD)
    flip_a_bit(lead, "manifest.json")
    assert resumed(crew.play(workers, plants.fault_at(7, "SIGKILL"))) == (3, True)
    assert [f"in {SHARD} fails its checksum" in each for each in crew.warnings()] == [True]

    for worker in workers:
        flip_a_bit(worker, SHARD)
    assert resumed(crew.play(workers, plants.fault_at(7, "SIGKILL"))) == (5, True)

    for worker in workers:
        buffers = worker.holder.buffers
        buffers.release(but=max(label.snapshot for label in buffers.labels()))
        flip_a_bit(worker, SHARD)
    assert resumed(crew.play(workers)) == (0, False)
    assert "Going on from the start" in crew.warnings()[-1]
    assert curve(crew.spec) == curve(calm)


@plants.plant
def killed_within(target, on_rank, after_calls, seconds):
    """So long after a call begins, which the rank has made so often before."""
    calls = iter(range(10**9))

    def wrapper(original, *args, **kwargs):
        if plants.rank() == on_rank and next(calls) == after_calls:
            threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return original(*args, **kwargs)

    plants.around(target, wrapper)


@plants.plant
def killed_halfway(target, argument, on_rank, after_calls=2):
    """A call gets only half of a shard, or of the room for one, and is the rank's last."""
    calls = iter(range(10**9))

    def wrapper(original, *args):
        is_snapshot = threading.current_thread().name.startswith("snapshot")
        if not (is_snapshot and plants.rank() == on_rank and next(calls) == after_calls):
            return original(*args)
        whole, args = args[argument], list(args)
        half = slice(len(whole) // 2)
        args[argument] = dict([*whole.items()][half]) if isinstance(whole, dict) else whole[half]
        original(*args)
        return os.kill(os.getpid(), signal.SIGKILL)

    plants.around(target, wrapper)


@both_loggings
def test_kills_within_a_snapshot_never_give_a_mixed_state(new_crew, new_spec):
    """Each takes the worker's memory with it, or leaves that as it was, by chance."""
    chance, endless = random.Random(0), {"steps": 10**6, "schedule": "constant"}
    crew = new_crew(*at_any_cost(), training=endless)
    copy = "mptj_trainer.output.snapshots.layout:ShardFile.copy"
    mirror = "mptj_trainer.snapshot_buffers.holders:Holders.read_into"
    commit = "mptj_trainer.output.snapshots.snapshotter:Snapshotter._commit_manifest"
    kills = [
        *((0, killed_halfway(copy, 1, 0)), (1, killed_halfway(mirror, 1, 1))),
        *((r, killed_within(copy, r, 2, chance.uniform(0, 0.01))) for r in (0, 1, 0, 1)),
        *((r, killed_within(commit, r, 2, chance.uniform(0, 0.003))) for r in (0, 1)),
    ]
    workers, starts = crew.hire(2), []
    for victim, kill in kills:
        report = crew.play(workers, kill)
        assert crew.warnings() == []
        starts.append(report.setup.resumed_from_step)
        if chance.random() < 0.5:
            crew.lose(workers[victim])
            workers = [workers[1 - victim], *crew.hire(1)]
    assert starts == sorted(set(starts)), "every round has come further"
    last = crew.play(workers, stop_at=report.step + 4)
    assert (last.setup.from_snapshot, crew.warnings()) == (True, [])
    play_round(calm := new_spec(training=endless), plants.stop_after(last.step), ranks=2)
    assert curve(crew.spec) == curve(calm) != []


@both_loggings
def test_divergence_goes_back_to_the_checkpoint_and_to_no_snapshot(new_spec):
    spec = new_spec(
        training={"steps": 18},
        precision={"mode": "bf16", "fallback": "fp32"},
        output={"checkpointEverySteps": 4},
    )
    diverge = plants.overflow(range(7, 99), only_in="bf16", forward=True)
    run = attempt(spec, at_every_step(), diverge)
    second = run.heard("setup")[1]
    assert (second.resumed_from_step, second.from_snapshot, second.precision) == (4, False, "fp32")
    assert (run.decision.verdict, run.heard("warning")) == ("succeed", [])
    assert run.job.status.totals.steps_redone == 16 - 4
