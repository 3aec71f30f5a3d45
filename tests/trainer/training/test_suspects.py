"""Suspect steps, on real ranks: wrong results, bad rows, and what becomes of each."""

import itertools
import json
import random
from pathlib import Path

import pytest
import torch

from mptj_api.protocol.down import Remedies
from mptj_api.protocol.figures import Verdicts
from tests.trainer import plants, reference
from tests.trainer.harness import (
    attempt,
    column,
    curve,
    from_folder,
    history,
    merged,
    play_round,
    train,
)
from tests.trainer.model.test_precision import metric
from tests.trainer.plants import around, plant
from tests.trainer.snapshots.crew import at_every_step
from tests.trainer.training.flips import flip
from tests.trainer.training.noise import every_step_is_suspect, other_kernel, replies

DROPOUT = {"model": {"config": {"attention_dropout": 0.1}}}
UNREAD = {"training": {"steps": 12, "logEverySteps": 6}, **DROPOUT}
"""Most steps have others queued behind them before the host reads their results."""


def weights(spec):
    return (Path(spec.output.uri) / "model/model.safetensors").read_bytes()


def cases(spec):
    paths = sorted(Path(spec.output.uri).glob("suspects/*"))
    return {case["step"]: case for case in (json.loads(path.read_text()) for path in paths)}


@pytest.fixture(scope="module")
def calm(new_spec):
    """On 3 ranks, and with nothing withheld, whatever happens."""
    spec = new_spec(**merged(UNREAD, {"training": {"spikes": "ignore"}}))
    train(spec, ranks=3)
    return spec


def test_flipped_bits_are_pinned_on_their_ranks_and_the_run_is_the_undisturbed_one(new_spec, calm):
    spec = new_spec(**UNREAD)
    flips = [flip({2}, 1, "forward"), flip({5}, 2, "backward"), flip({12}, 0, "weights")]
    reports = play_round(spec, *flips, workers=3)
    assert [report.ending.reason for report in reports] == ["Completed"] * 3
    assert (curve(spec), weights(spec)) == (curve(calm), weights(calm))
    for report in reports:
        found = [(each.step, each.verdict, each.worker) for each in report.suspect_steps]
        assert found == [(2, "hardware", 1), (5, "hardware", 2), (12, "hardware", None)]
        assert report.progress.verdicts == Verdicts(hardware=3)
    assert "rank 1 computed a wrong result" in cases(spec)[2]["message"]
    assert set(column(spec, "skipped_steps")[-1].values()) == {0}


def test_a_replay_that_goes_wrong_itself_is_never_applied(new_spec, calm):
    spec = new_spec(**UNREAD)
    run = train(spec, flip({4}, 2, "backward", attempts=(0, 2)), ranks=3)
    (suspect,) = run.heard("suspect")
    assert (suspect.worker, "rank 2 computed" in suspect.message) == (0, True)
    assert suspect.message.startswith(f"Step {suspect.step} was applied. ")
    assert weights(spec) == weights(calm)
    assert metric(run, "mptj_suspect_steps_total", verdict="hardware") == 1


@pytest.mark.parametrize(("workers", "where"), [(3, "forward"), (2, "backward")])
def test_a_rank_that_errs_every_time_ends_the_round_with_no_step_lost(
    new_spec, calm, workers, where
):
    spec = new_spec(**UNREAD)
    reports = play_round(spec, flip(range(4, 99), 1, where, attempts=None), workers=workers)
    assert [not report.ending.echo for report in reports] == [False, True, False][:workers]
    assert reports[1].ending.reason == "WrongResult"
    assert "Rank 1 keeps getting other results" in reports[1].ending.message
    assert train(spec, ranks=3).heard("setup")[0].resumed_from_step == 3
    assert history(spec)[-1]["loss"] == pytest.approx(history(calm)[-1]["loss"], rel=0.01)
    assert workers != 3 or weights(spec) == weights(calm)


def test_with_lora_a_flip_in_the_backward_pass_is_pinned_too(new_spec, tmp_path):
    spec = new_spec(model=from_folder(reference.save_model(tmp_path), lora={}))
    (suspect,) = train(spec, flip({4}, 1, "backward"), ranks=2).heard("suspect")
    assert "rank 1 computed a wrong result" in suspect.message


@pytest.mark.parametrize(
    ("mode", "targets", "ranks"), [("bf16", 1, 3), ("fp8", 1, 4), ("fp8", 256, 2)]
)
def test_the_rounding_of_another_kernel_blames_nobody_and_hides_no_flip(
    new_spec, tmp_path, mode, targets, ranks
):
    """`tests/unit/trainer/suspects/test_noise.py` has the cases between these."""
    training = {"steps": 5, "logEverySteps": None}
    spec = new_spec(data=replies(tmp_path, targets), precision={"mode": mode}, training=training)
    planted = *every_step_is_suspect(), other_kernel(1, mode, targets), flip({2}, 0, "backward")
    flipped, *healthy = train(spec, *planted, ranks=ranks).heard("suspect")
    assert [each.worker for each in healthy if "repeats in each" in each.message] == [None] * 3
    assert "rank 0 computed a wrong result" in flipped.message
    assert {row["targets"] for row in cases(spec)[3]["rows"]} == {targets}
    assert set(column(spec, "skipped_steps")[-1].values()) == {0}


@plant
def own_random_numbers():
    """A model that no seed makes repeat itself: no two passes have the same scale."""
    calls = itertools.count()
    around(
        "transformers.models.llama.modeling_llama:LlamaRMSNorm.forward",
        lambda original, *args: original(*args) * 1.15 ** (next(calls) + 2.5 * plants.rank()),
    )


def test_a_model_that_never_repeats_itself_blames_nobody(new_spec):
    spec = new_spec(training={"steps": 2})
    run = train(spec, own_random_numbers(), flip({2}, 0, "weights"), ranks=2)
    assert [(each.verdict, each.worker) for each in run.heard("suspect")] == [("unexplained", None)]


@pytest.mark.parametrize(("step", "are_long"), [(3, True), (6, True), (5, False)])
def test_a_stop_leaves_a_withheld_step_to_the_next_round_only_if_steps_are_long(
    new_spec, calm, step, are_long
):
    spec, share = new_spec(**UNREAD), "mptj_trainer.loop.steps:_LONG_STEP_SHARE_OF_GRACE"
    planted = plants.set_attribute(share, 0 if are_long else 1), plants.stop_after(step)
    report = play_round(spec, flip({step}, 0, "forward"), *planted, ranks=3)[0]
    assert train(spec, ranks=3).heard("setup")[0].resumed_from_step == report.step - are_long
    assert weights(spec) == weights(calm)


def test_no_snapshot_counts_a_withheld_step_as_taken(new_spec, calm, tmp_path):
    spec, crash = new_spec(**UNREAD), plants.fault_at(4, "SIGKILL", once=tmp_path / "once")
    run = attempt(spec, at_every_step(), flip({3}, 1, "forward"), crash, ranks=3)
    assert [setup.resumed_from_step for setup in run.heard("setup")] == [0, 2]
    assert weights(spec) == weights(calm)


@plant
def counting_buffer():
    """One that each rank's rows change, and that changes each forward pass."""

    def init(original, norm, *args, **kwargs):
        original(norm, *args, **kwargs)
        norm.register_buffer("calls", torch.zeros(1))

    def forward(original, norm, hidden):
        norm.calls += norm.training * hidden.detach()[0, 0].argmax()
        return original(norm, hidden) * (1 + norm.calls / 10)

    around("transformers.models.llama.modeling_llama:LlamaRMSNorm.__init__", init)
    around("transformers.models.llama.modeling_llama:LlamaRMSNorm.forward", forward)


def test_a_replay_leaves_no_trace_in_buffers(new_spec):
    calm, spec = new_spec(**UNREAD), new_spec(**UNREAD)
    train(calm, counting_buffer(), ranks=2)
    (suspect,) = train(spec, counting_buffer(), flip({3}, 0, "backward"), ranks=2).heard("suspect")
    assert "rank 0 computed a wrong result" in suspect.message
    assert (curve(spec), weights(spec)) == (curve(calm), weights(calm))


@plant
def overflow_in(module_class):
    """Of step 3, on every rank and in every attempt."""
    due = [False]

    def begin(original, queue, step, *args):
        due[0] = step == 3
        return original(queue, step, *args)

    around(plants.ATTEMPT, begin)
    around(
        f"transformers.models.llama.modeling_llama:{module_class}.forward",
        lambda original, *args: original(*args) * (1e6 if due[0] else 1) * (1e6 if due[0] else 1),
    )


@pytest.mark.parametrize("recomputed", ["none", "selective", "full"])
def test_an_overflow_that_repeats_names_the_first_module(new_spec, recomputed):
    spec = new_spec(
        training={"steps": 4},
        precision={"mode": "fp16", "lossScale": {"initial": 64}},
        sharding={"activationCheckpointing": recomputed},
    )
    (suspect,) = train(spec, overflow_in("LlamaMLP"), ranks=2).heard("suspect")
    assert (suspect.step, suspect.verdict, suspect.worker) == (3, "precision", None)
    assert "The first that was not finite is the output of model.layers.0.mlp." in suspect.message
    assert suspect.message.startswith(f"Step {suspect.step} was skipped. ")
    assert cases(spec)[3]["module"] == "model.layers.0.mlp"
    assert column(spec, "skipped_steps")[-1]["nonfinite_loss"] == 1


def test_an_overflow_that_a_lower_scale_cures_is_no_suspect(new_spec):
    spec = new_spec(precision={"mode": "fp16", "lossScale": {"initial": 2**20}})
    assert train(spec).heard("suspect") == []
    assert column(spec, "skipped_steps")[-1]["overflow"] > 0


NOISE = "".join(random.Random(0).choices("§¶©®±µ¿ÆÐÞßæðþ€", k=24))
NOISE_ROW = 375
"""Step 52 takes it."""


@pytest.fixture(scope="module")
def noisy(new_spec, tmp_path_factory):
    """Makes the spec of a run whose data has a file with one row of noise."""
    folder = tmp_path_factory.mktemp("noisy")
    text = " ".join(random.Random(0).choices(["one", "two", "three", "four", "five"], k=6000))
    lines = [json.dumps({"text": text[at : at + 63]}) + "\n" for at in range(0, 63 * 419, 63)]
    lines.insert(NOISE_ROW, json.dumps({"text": NOISE}) + "\n")
    (folder / "texts.jsonl").write_text("".join(lines))
    data = {"train": [{"uri": str(folder)}], "sequenceLength": 64, "packing": False}

    def make(spikes):
        training = {"steps": 60, "logEverySteps": 10, "learningRate": 1e-2, "spikes": spikes}
        return new_spec(data=data, training=training)

    return make


def test_a_row_of_noise_is_named_and_by_default_changes_no_result(noisy):
    ignoring, spec = noisy("ignore"), noisy(None)
    assert train(ignoring, ranks=2).heard("suspect") == []
    (suspect,) = train(spec, ranks=2).heard("suspect")
    assert (curve(spec), weights(spec)) == (curve(ignoring), weights(ignoring))
    assert (suspect.verdict, suspect.worker) == ("data", None)
    assert f"Of its rows, {NOISE_ROW} stands out." in suspect.message
    assert suspect.message.startswith(f"Step {suspect.step} was applied. ")
    assert "withheld" not in suspect.message
    assert not {*NOISE} & {*suspect.message}
    worst, *others = cases(spec)[suspect.step]["rows"]
    assert (worst["row"], worst["text"]) == (NOISE_ROW, f"{NOISE}<|end|>")
    assert (worst["source"], worst["files"]) == (
        "data.train",
        [f"{spec.data.train[0].uri}/texts.jsonl"],
    )
    assert [row["standsOut"] for row in (worst, *others)] == [True] + [False] * 6


def test_skip_leaves_out_the_same_step_at_any_size_and_across_a_crash(noisy):
    alone, spec = noisy("skip"), noisy("skip")
    (suspect,) = train(alone).heard("suspect")
    assert suspect.message.startswith(f"Step {suspect.step} was left out. ")
    spec = spec.but(output=spec.output.but(checkpoint_every_steps=suspect.step - 1))
    crash = plants.fault_at(suspect.step, "SIGKILL")
    play_round(spec, crash, ranks=2, remedies=Remedies(unstaged_saves=True))
    run = train(spec, ranks=3)
    assert run.heard("setup")[0].resumed_from_step == suspect.step - 1
    assert [each.step for each in run.heard("suspect")] == [suspect.step]
    assert column(spec, "skipped_steps") == column(alone, "skipped_steps")
    assert column(spec, "loss") == pytest.approx(column(alone, "loss"), rel=1e-3)
    assert metric(run, "mptj_skipped_steps_total", reason="spike") == 1


def test_a_step_that_is_left_out_changes_no_weight(noisy):
    spec = noisy("skip")
    spec = spec.but(output=spec.output.but(checkpoint_every_steps=1, keep_checkpoints=60))
    (suspect,) = train(spec).heard("suspect")
    shards = sorted(Path(spec.output.uri).glob("checkpoints/*/shard-00000*"))
    before, left_out, after = (path.read_bytes() for path in shards[suspect.step - 2 :][:3])
    assert before == left_out != after
