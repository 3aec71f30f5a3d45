"""Numerics by layer, and FP8 that gives way by layer."""

from contextlib import nullcontext
from functools import partial
from itertools import groupby

import pytest
import torch

from mptj_api.protocol.up import Activity
from tests.trainer import plants, probes, reference
from tests.trainer.harness import (
    attempt,
    column,
    crash_and_resume,
    curve,
    from_folder,
    history,
    train,
)

LAYER = "model.layers.1.mlp.down_proj"
SHARD = "mptj_trainer.training.assembly:shard"
WATCH = "mptj_trainer.step.layer_watch:LayerWatch"


def fp8(**settings):
    return {"mode": "fp8", "fp8": settings}


def figures(run):
    """Those of each logged step."""
    return list({each.step: each.layers for each in run.heard("progress")}.values())


def _change_module(name, change):
    def shard(original, *args):
        sharded = original(*args)
        change(sharded.model.get_submodule(name))
        return sharded

    plants.around(SHARD, shard)


@plants.plant
def outliers(name=LAYER, gain=1):
    """A row's first token is huge on its way through one layer. In BF16 that changes no bit.

    A short run hardly needs any one layer. With a `gain` on its output, the loss depends on it.
    """

    def scaled(values, factor):
        return torch.cat((values[:, :1] * factor, values[:, 1:]), 1)

    def change(layer):
        layer.register_forward_pre_hook(lambda _, args: scaled(args[0], 2.0**20))
        layer.register_forward_hook(lambda _, _args, output: gain * scaled(output, 2.0**-20))

    _change_module(name, change)


@plants.plant
def breaks_in_fp8(direction):
    """For as long as the layer is in FP8."""

    def product(broken, original, layer, values):
        output = original(layer, values)
        if layer is broken and direction == "backward" and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.nan)
        return output * torch.nan if layer is broken and direction == "forward" else output

    def change(layer):
        plants.around("mptj_trainer.model.fp8.linear:Fp8Linear._in_fp8", partial(product, layer))

    _change_module(LAYER, change)


@plants.plant
def record_true_peaks(folder):
    """Each block's output and its gradient, seen from within the block."""

    def note(kind, block, values):
        plants.record(folder, [kind, f"model.layers.{block}", float(values.abs().max())])

    def forward(original, block, *args, **kwargs):
        output, index = original(block, *args, **kwargs), block.self_attn.layer_idx
        note("activations", index, output.detach())
        output.register_hook(partial(note, "gradients", index))
        return output

    plants.no_self_check()()
    plants.around("transformers.models.llama.modeling_llama:LlamaDecoderLayer.forward", forward)


@plants.plant
def unwatched():
    def no_samples(original, errors, *args):
        original(errors, *args)
        for layers in errors._layers:
            for layer in layers.values():
                layer.sample = None

    plants.around("mptj_trainer.numerics.fp8_errors:Fp8Errors.__init__", no_samples)
    plants.around(f"{WATCH}.measuring", lambda *_: nullcontext())
    plants.around(f"{WATCH}.after_step", lambda _original, _watch, state, _scale: state)


@plants.plant
def traced_but_not_compiled():
    """The real tracer and autograd, without the minute that generating code takes on a CPU."""
    plants.around("torch:compile", lambda real, *a, **k: real(*a, **k, backend="aot_eager"))


def test_the_peaks_are_the_largest_of_all_ranks_and_passes(new_spec, tmp_path):
    precision = {"mode": "fp16", "lossScale": {"initial": 4}}
    spec = new_spec(training={"steps": 1, "microBatchSize": 2}, precision=precision)
    (found,) = figures(train(spec, record_true_peaks(tmp_path), ranks=2))
    true = {"activations": {}, "gradients": {}}
    for kind, block, peak in sorted(plants.recorded(tmp_path)):
        true[kind][block] = peak / 4 if kind == "gradients" else peak
    assert (found.activations, found.gradients) == (true["activations"], true["gradients"])
    assert (found.activation_limit, found.gradient_limit) == (65504, 65504 / 4)
    assert (found.fp8_errors, found.bf16_layer_count) == ({}, 0)
    assert 0 < max(found.underflow.values()) < 0.05


def test_a_scale_that_is_too_low_or_too_high_shows_by_block(new_spec):
    def with_scale(scale):
        precision = {"mode": "fp16", "lossScale": {"initial": scale, "dynamic": False}}
        return figures(attempt(new_spec(training={"steps": 2}, precision=precision)))[0]

    assert min(with_scale(2**-10).underflow.values()) > 0.9
    high = with_scale(2**30)
    assert list(high.gradients) == ["model.layers.1", "model.layers.0"]
    assert set(high.gradients.values()) == {high.gradient_limit}


def test_a_healthy_model_keeps_every_layer_and_its_curve(new_spec):
    training, sharding = {"steps": 20}, {"activationCheckpointing": "selective"}
    plain = new_spec(training=training, sharding=sharding, precision={"mode": "fp8"})
    watched = new_spec(training=training, sharding=sharding, precision=fp8(adaptive=True))
    train(plain, unwatched())
    steps = figures(train(watched))
    assert curve(watched) == curve(plain)
    assert {step.bf16_layer_count for step in steps} == {0}
    assert all(0.02 < error < 0.05 for step in steps for error in step.fp8_errors.values())
    assert {len(step.fp8_errors) for step in steps} == {3}


def test_a_layer_with_outliers_moves_alone_and_the_run_ends_nearer_bf16(new_spec):
    # From random weights, runs differ by more through chance than through any one layer.
    base = new_spec(training={"steps": 40, "learningRate": 3e-3}, precision={"mode": "bf16"})
    train(base, outliers(gain=64))
    trained = {"model": from_folder(f"{base.output.uri}/model"), "data": {"evalFraction": 0.003}}
    final, last = {}, {}
    for name, precision in (
        ("bf16", {"mode": "bf16"}),
        ("plain", {"mode": "fp8"}),
        ("adaptive", fp8(adaptive=True)),
    ):
        training = {"steps": 20, "logEverySteps": 5, "learningRate": 1e-4}
        spec = new_spec(**trained, training=training, precision=precision)
        last[name] = figures(train(spec, outliers(gain=64)))[-1]
        final[name] = history(spec)[-1]["eval_loss"]
    assert (last["adaptive"].bf16_layers, last["adaptive"].bf16_layer_count) == ([LAYER], 1)
    assert max(last["adaptive"].fp8_errors.values()) < 0.05
    assert last["plain"].bf16_layers == []
    assert last["plain"].fp8_errors[LAYER] > 0.5
    assert abs(final["adaptive"] - final["bf16"]) < abs(final["plain"] - final["bf16"]) / 10


def test_the_move_outlasts_a_crash_another_size_and_another_job(new_spec):
    spec = new_spec(training={"steps": 4}, precision=fp8(adaptive=True))
    resumed = crash_and_resume(spec, outliers(), ranks=2, then=1)
    assert [step.bf16_layers for step in figures(resumed)][-2:] == [[LAYER]] * 2
    assert not any("BF16" in note for note in resumed.heard("note")), "it was found anew"

    longer = spec.but(training=spec.training.but(steps=5))
    assert figures(train(longer, outliers()))[-1].bf16_layers == [LAYER]
    model = {"preset": None, "config": None, "fromCheckpoint": {"uri": spec.output.uri}}
    branch = new_spec(model=model, training={"steps": 1}, precision=fp8(adaptive=True))
    assert figures(train(branch))[-1].bf16_layers == [LAYER]

    plain = spec.but(training=spec.training.but(steps=6), precision=spec.precision.but(fp8=None))
    last = figures(train(plain, outliers()))[-1]
    assert (last.bf16_layers, next(iter(last.fp8_errors))) == ([], LAYER)


def test_outliers_in_frozen_weights_are_found_through_compiled_and_recomputed_blocks(
    new_spec, tmp_path
):
    source = reference.save_model(tmp_path / "model", num_hidden_layers=1, mlp_bias=True)
    tensors, mlp = reference.tensors_in(source), "model.layers.0.mlp"
    for name in ("gate_proj", "up_proj"):
        tensors[f"{mlp}.{name}.weight"][5] *= 2**9
    tensors[f"{mlp}.down_proj.weight"][:, 5] /= 2**18
    reference.change_tensors(source, tensors)
    spec = new_spec(
        model=from_folder(source, lora={"targets": ["down_proj", "q_proj"]}),
        training={"steps": 3, "compile": True},
        sharding={"activationCheckpointing": "full"},
        precision=fp8(adaptive=True),
    )
    run = train(spec, traced_but_not_compiled(), probes.record_graphs(tmp_path))
    assert [step.bf16_layers for step in figures(run)] == [[f"{mlp}.down_proj"]] * 3
    before, *after = plants.recorded(tmp_path)
    assert after == [before + 1] * 2
    assert [activity for activity, _ in groupby(run.heard("activity"))].count(
        Activity.COMPILING
    ) == 2
    assert column(spec, "step") == [1, 2, 3]


def test_rowwise_scales_spare_the_other_tokens_and_exclude_spares_the_layer(new_spec):
    rowwise = new_spec(training={"steps": 2}, precision=fp8(recipe="rowwise", adaptive=True))
    excluding = new_spec(training={"steps": 2}, precision=fp8(exclude=["*.down_proj"]))
    for spec, gathers_fp8 in ((rowwise, False), (excluding, True)):
        run = train(spec, outliers(), ranks=2)
        assert ("fp8AllGather" in run.heard("setup")[0].optimisations) == gathers_fp8
        assert all(0.02 < max(step.fp8_errors.values()) < 0.05 for step in figures(run))
        assert figures(run)[-1].bf16_layers == []


@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("backward", 7)])
def test_layers_give_way_before_the_whole_job_does(new_spec, direction, count):
    precision = fp8(adaptive=True) | {"fallback": "bf16"}
    spec = new_spec(training={"steps": 14, "logEverySteps": 100}, precision=precision)
    run = train(spec, breaks_in_fp8(direction))
    moved = figures(run)[-1].bf16_layers
    assert (LAYER in moved, len(moved)) == (True, count)
    assert all(name.startswith("model.layers.1.") for name in moved)
    assert set(column(spec, "precision")) == {"fp8"}
    assert sum(count for _, count in run.heard("progress")[-1].skips) == 3


def test_a_pattern_that_matches_nothing_fails_the_job_with_the_cure(new_spec):
    run = attempt(new_spec(precision=fp8(exclude=["*.down_proj", "*.fc2"])))
    assert run.ending.reason == "BadInput"
    assert "exclude has *.fc2, which matches no linear layer" in run.ending.message
    assert "*.down_proj, *.gate_proj" in run.ending.message
