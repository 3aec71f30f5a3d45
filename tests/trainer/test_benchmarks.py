"""The benchmarks measure real things, and survive each other. No test here judges a speed."""

import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import alarms, h100, trainer
from benchmarks.peer_launch import PeerError, run_peer
from benchmarks.product import require_tuned, train
from benchmarks.report import COLUMNS, Failure, Result, Target, measure_all, publish
from benchmarks.timing import in_turns, median_step, ratio_margin
from benchmarks.workload import Workload, llama
from mptj_api.protocol.down import Optimisation
from mptj_api.sizing.shape import Shape
from tests.trainer import plants
from tests.trainer.harness import attempt

MICRO = Workload(
    llama(layers=2, width=32, heads=2, feed_forward=64, vocabulary=512),
    sequence_length=16,
    rows=2,
    steps=3,
)


def printed_rows(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    cells = [[cell.strip() for cell in line.strip("|").split(" | ")] for line in lines]
    assert tuple(cells[0]) == COLUMNS
    return [dict(zip(COLUMNS, row, strict=True)) for row in cells[2:]]


def number(cell):
    return float(cell.split()[0].replace(",", ""))


@pytest.mark.parametrize(
    ("ours", "target", "verdict"),
    [
        (1, Target(at_most=0.5), "met"),
        (1.1, Target(at_most=0.5), "missed"),
        (1.9, Target(at_least=1), "missed"),
        (2.3, Target(at_least=0.9, at_most=1.1), "missed"),
        (3, Target(at_least=3, of_ours=True), "met"),
        (3, None, ""),
    ],
)
def test_a_result_is_judged_by_its_target(ours, target, verdict):
    assert Result("what", ours, "peer", 2, "s", target).cells()[-1] == verdict


def test_a_failing_row_hides_no_other(capsys):
    def broken():
        yield Result("before", 1, "peer", 2, "s")
        raise ValueError("two\nlines")

    rows = measure_all({"broken": broken, "whole": lambda: [Result("after", 3, "peer", 2, "s")]})
    assert publish(rows, "a machine") == 1
    assert [(row["What"], row["Ratio"], row["Result"]) for row in printed_rows(capsys)] == [
        ("before", "0.500x", ""),
        ("broken", "", "failed: ValueError: two lines"),
        ("after", "1.500x", ""),
    ]


def test_a_stuck_row_hides_no_other(capsys):
    code = """
import threading
from benchmarks.report import Result, publish_within

whole = lambda: [Result("whole", 3, "peer", 2, "s")]
publish_within(2, {"first": whole, "stuck": threading.Event().wait, "last": whole}, "a machine")
"""
    result = subprocess.run((sys.executable, "-c", code), stdout=subprocess.PIPE, text=True)
    print(result.stdout)
    assert result.returncode == 1
    assert [(row["What"], row["Result"]) for row in printed_rows(capsys)] == [
        ("whole", ""),
        ("stuck", "failed: not done in time"),
        ("last", "failed: not done in time"),
    ]


def test_sides_take_turns_and_cold_steps_are_left_out():
    clock = iter(range(6))
    assert in_turns(clock.__next__, clock.__next__, 3) == ([0, 3, 4], [1, 2, 5])
    assert median_step([[0, 50, 51, 53], [0, 50, 53]], warm_up=2) == 2


def test_the_h100_command_measures_every_row_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["h100", "--tiny"])
    assert h100.main() == 0
    rows = printed_rows(capsys)
    peers = (
        "OLMo",
        "mptj plan",
        "default",
        "OLMo",
        "on text",
        "NeMo",
        "A step",
        "with TF32",
        "without TF32",
        "compiled",
        "recomputing",
        "default",
    )
    for row, peer in zip(rows, peers, strict=True):
        assert peer in row["Beside"]
        assert 0 < number(row["Ours"]) < math.inf
        assert 0 < number(row["Theirs"]) < math.inf
        assert row["Result"] == "", "a CPU is not held to a GPU's targets"
    assert number(rows[1]["Ours"]) == pytest.approx(number(rows[1]["Theirs"]), rel=0.2)


def test_rows_past_the_deadline_fail_by_name():
    rows = h100.Table(h100.TINY, seconds=0).rows()
    reason = "TimeoutError: no time was left: name this row to run it alone"
    assert measure_all(rows) == [Failure(name, reason) for name in rows]


def test_a_fault_in_either_side_is_reported_with_its_cause():
    with pytest.raises(RuntimeError, match="planted crash"):
        train(replace(MICRO, ranks=1), lambda _: plants.fault_at(2, "raise"))
    with pytest.raises(PeerError, match="NO_SUCH_BACKEND"):
        run_peer("hugging_face", replace(MICRO, ranks=1), "no_such_backend")


def test_a_job_that_went_without_an_optimisation_is_refused_by_its_name(new_spec):
    job = attempt(new_spec(training={"steps": 1})).job
    require_tuned(job)
    with pytest.raises(RuntimeError, match="ran without compile"):
        require_tuned(job, Optimisation.COMPILE)
    ledger = job.status.recovery
    remedies = ledger.remedies.but(without=[Optimisation.CUDNN_ATTENTION])
    job.status = job.status.but(recovery=ledger.but(remedies=remedies))
    with pytest.raises(RuntimeError, match="fell back from cudnnAttention"):
        require_tuned(job)


@pytest.mark.parametrize("row", [trainer.step_time, trainer.throughput])
def test_a_peer_takes_turns_with_the_trainer_on_two_ranks(row):
    (result,) = row(2, MICRO)
    assert 0 < result.ours != result.theirs > 0
    assert f"± {result.margin:.3f}" in result.cells()[4]


def test_the_interval_of_a_ratio_holds_the_truth_19_times_in_20_on_a_drifting_machine():
    random, hits = np.random.default_rng(0), 0
    for _ in range(400):
        drift = random.uniform(1, 2, 100)
        ours, theirs = ((size * drift * random.normal(1, 0.05, 100)).tolist() for size in (1.1, 1))
        hits += abs(sum(ours) / sum(theirs) - 1.1) < ratio_margin(ours, theirs)
    assert 0.92 < hits / 400 < 0.98


def test_short_chats_are_timed_at_both_lengths():
    (result,) = trainer.padding(1, replace(MICRO, sequence_length=256, data="unpacked chats"))
    assert 0 < result.ours != result.theirs > 0


def test_bytes_are_those_of_the_model():
    activations, gathers = trainer.bf16_bytes(replace(MICRO, steps=1))
    assert 0.5 < activations.ratio < 0.6
    shape = Shape.of(MICRO.config)
    block = (shape.parameters - 2 * shape.embedding - shape.width) // shape.layers
    regathered = block * (shape.layers - 1)
    assert gathers.theirs * trainer.MEGABYTE == pytest.approx(4 * (shape.parameters + regathered))
    assert gathers.ratio == 0.5


def test_the_memory_row_tells_full_logits_from_chunks():
    sizes = MICRO.sizes | {"vocab_size": 2**16}
    workload = replace(MICRO, sizes=sizes, sequence_length=512, steps=1, ranks=1)
    (result,) = trainer.peak_memory(workload)
    logits = 4 * workload.tokens_per_step * 2**16 / trainer.MEGABYTE
    assert result.theirs - result.ours > logits


def test_each_periodic_checkpoint_is_timed():
    workload = replace(MICRO, ranks=1, steps=5, checkpoint_every_steps=2)
    pause, cycle = trainer.checkpoint_pause(1, workload)
    assert min(pause.ours, pause.theirs, cycle.ours, cycle.theirs) > 0


@pytest.mark.parametrize(
    ("kind", "mode", "steps"), [("pretraining", "fp16", 200), ("chats", "bf16", 1000)]
)
def test_a_healthy_run_raises_no_alarm(kind, mode, steps):
    """Chats have a few true spikes as training begins, so their rate needs a longer run."""
    wrong, replayed, computed = alarms.false_alarms(kind, mode, steps)
    assert wrong.ours == 0
    assert replayed.ratio < 0.01
    assert computed.ours >= steps


def test_the_checks_are_timed_on_and_off_in_one_run():
    (row,) = trainer.cost_of_checks(2, replace(MICRO, ranks=1))
    assert 0 < row.ours != row.theirs > 0
