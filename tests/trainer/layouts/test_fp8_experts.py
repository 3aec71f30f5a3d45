"""Jobs whose experts multiply in FP8, which a CPU emulates."""

import pytest
import torch

from mptj_trainer.output.run import Run
from tests.trainer import plants
from tests.trainer.harness import attempt, column, crash_and_resume, train
from tests.trainer.layouts.models import job, save, take_through

MULTIPLY = "mptj_trainer.model.fp8.grouped:_multiply"
ONLY_EXPERTS = {"mode": "fp8", "fp8": {"exclude": ["self_attn.*"]}}
"""The linear layers' scales span a pass, and so would differ between layouts."""


@plants.plant
def record_products(folder):
    """For each step: the sizes of the experts' matrices in the FP8 products, in order."""
    sizes = []

    def multiply(original, tokens, stack, ends):
        sizes.append("x".join(map(str, stack.shape[1:])))
        return original(tokens, stack, ends)

    def step(original, *args, **kwargs):
        sizes.clear()
        result = original(*args, **kwargs)
        plants.record(folder, sorted(set(sizes)))
        return result

    plants.around(MULTIPLY, multiply)
    plants.around("mptj_trainer.step.stepper:Stepper.train", step)


@plants.plant
def broken_kernel(fault):
    def multiply(original, *operands):
        if fault == "raises":
            raise RuntimeError("cutlass cannot run, error 7")
        if fault == "wrong":
            return original(*operands).roll(1, 0) * 8
        in_backward = torch._C._current_graph_task_id() >= 0
        return original(*operands) * (torch.nan if in_backward else 1)

    plants.around(MULTIPLY, multiply)


@pytest.mark.parametrize(
    ("kind", "recomputed", "sizes"),
    [
        ("experts", "selective", ["16x32", "32x16", "32x32"]),
        ("sinks", "full", ["128x32", "32x128", "32x64", "64x32"]),
    ],
)
def test_every_layout_has_the_fp8_products_and_the_figures_of_one_rank(
    new_spec, tmp_path, kind, recomputed, sizes
):
    layouts = [(2, 1, 1), (2, 2, 2), (3, 1, 3)]
    train(alone := job(new_spec, tmp_path, kind, len(layouts), precision=ONLY_EXPERTS))
    changes = {"precision": ONLY_EXPERTS, "sharding": {"activationCheckpointing": recomputed}}
    spec = job(new_spec, tmp_path, kind, len(layouts), **changes)
    take_through(spec, layouts, record_products(tmp_path))
    assert plants.recorded(tmp_path, 0) == [sizes] * len(layouts)
    assert column(spec, "loss") == pytest.approx(column(alone, "loss"), abs=5e-3)
    assert column(spec, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=0.02)


def test_frozen_experts_follow_bf16_through_a_crash_with_adaptive_layers(new_spec, tmp_path):
    def lora(**precision):
        model = {"lora": {}}
        return job(new_spec, tmp_path, "experts", 4, model=model, precision=precision)

    train(in_bf16 := lora(mode="bf16"))
    spec = lora(mode="fp8", fp8={"adaptive": True})
    run = crash_and_resume(spec, ranks=2, then=1)
    assert "fp8Experts" in run.heard("setup")[0].optimisations
    assert column(spec, "loss") == pytest.approx(column(in_bf16, "loss"), rel=0.01)
    assert column(spec, "grad_norm") == pytest.approx(column(in_bf16, "grad_norm"), rel=0.15)


@pytest.mark.parametrize(
    ("exclude", "width", "sizes", "told"),
    [
        (["experts"], 16, [], []),
        (["experts.gate_up_proj"], 16, ["16x32", "32x16"], []),
        (None, 24, ["32x48", "48x32"], ["The experts keep down_proj in BF16"]),
    ],
)
def test_stacks_that_are_excluded_or_of_odd_sizes_stay_in_bf16(
    new_spec, tmp_path, exclude, width, sizes, told
):
    precision = {"mode": "fp8", "fp8": {"exclude": exclude}}
    spec = job(new_spec, tmp_path, "experts", 1, precision=precision)
    save(tmp_path, "experts", moe_intermediate_size=width)
    run = train(spec, record_products(tmp_path))
    assert plants.recorded(tmp_path) == [sizes]
    assert ("fp8Experts" in run.heard("setup")[0].optimisations) == bool(sizes)
    assert [note.split(":")[0] for note in run.heard("note") if "The experts" in note] == told


@pytest.mark.parametrize(("fault", "retries"), [("raises", 1), ("wrong", 2), ("gradients", 1)])
def test_a_job_goes_on_in_fp8_without_a_kernel_that_fails(new_spec, tmp_path, fault, retries):
    """The self-check names no kernel, so its round is first tried again as it was."""
    steps = 2 if fault == "gradients" else 1
    spec = job(new_spec, tmp_path, "experts", steps, precision=ONLY_EXPERTS)
    save(tmp_path, "experts", initializer_range=0.4)
    run = attempt(spec, broken_kernel(fault))
    assert (run.decision.verdict, len(run.lines)) == ("succeed", retries), (run.lines, run.ending)
    assert "fp8Experts" in run.lines[-1]
    assert "fp8Experts" not in run.heard("setup")[-1].optimisations
    assert column(spec, "precision") == ["fp8"] * steps
    assert None not in column(spec, "grad_norm")


@plants.plant
def begun_by_an_earlier_release():
    Run.is_of_earlier_release = True


def test_a_run_of_an_earlier_release_keeps_its_experts_in_bf16(new_spec, tmp_path):
    for planted, in_fp8 in (((), True), ((begun_by_an_earlier_release(),), False)):
        spec = job(new_spec, tmp_path, "experts", 1, precision={"mode": "fp8"})
        (setup,) = train(spec, *planted).heard("setup")
        assert ("fp8Experts" in setup.optimisations) == in_fp8
