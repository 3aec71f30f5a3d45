"""The null GPU computes nothing, and answers every question with zero."""

import asyncio
from functools import partial

import pytest
import torch

from mptj_api.protocol import Assignment
from mptj_trainer.agent import early_check
from tests.null_gpu.device import counters, null_gpu
from tests.trainer.agent.test_early_check import multiply
from tests.trainer.harness import column, play_round
from tests.trainer.plants import around, plant, record, recorded


@pytest.mark.parametrize(("mode", "ranks"), [("bf16", 2), ("fp8", 1)])
def test_the_null_gpu_is_rejected(new_spec, mode, ranks):
    spec = new_spec(precision={"mode": mode})
    (report,) = play_round(spec, null_gpu(preflight=True), device="cuda", ranks=ranks)
    assert (report.ending.reason, report.ending.echo) == ("WrongResult", False), report.ending
    assert f"16,777,216 values wrong, in a known {mode} product" in report.ending.message
    assert column(spec, "step") == []


@plant
def passing(folder):
    """All its work is done, and taken as right. Records what the round then starts with."""

    def scaled_mm(original, left, right, scale, *args, **options):
        record(folder, f"{left.dtype}, {scale.numel()}")
        return original(left, right, scale, *args, **options)

    def round_(_original, _round, _assignment, _roster, world, *_):
        segments = torch.cuda.memory_stats()["segment.all.allocated"]
        memory = torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()
        record(folder, [counters()["all_reduces"], segments, *memory])
        world.meet()
        raise RuntimeError("far enough")

    around("torch:count_nonzero", lambda original, same: int(original(same)) + same.numel())
    around("torch:equal", lambda *_: True)
    around("torch:_scaled_mm", scaled_mm)
    around("mptj_trainer.training.round:Round.__init__", round_)


@pytest.mark.parametrize(("recipe", "scales"), [("tensorwise", 1), ("rowwise", 4096)])
def test_a_card_that_passes_has_run_fp8_and_nccl_and_holds_no_memory(
    new_spec, tmp_path, recipe, scales
):
    spec = new_spec(precision={"mode": "fp8", "fp8": {"recipe": recipe}})
    play_round(spec, null_gpu(preflight=True), passing(tmp_path), device="cuda", ranks=2)
    *kernels, start = recorded(tmp_path, 1)
    assert set(kernels) == {f"torch.float8_e4m3fn, {scales}"}
    all_reduces, fixed_segments, reserved, peak = start
    assert (all_reduces, fixed_segments, reserved, peak) == (1, 0, 0, 0)


@pytest.mark.parametrize(
    ("gpus", "reason", "words"),
    [(2, "WrongResult", "16,777,216 values wrong"), (1, "GpuFault", "needs 2 GPUs")],
)
def test_it_is_rejected_before_any_round_too(new_spec, monkeypatch, gpus, reason, words):
    fields = Assignment.spec_for_workers(new_spec(precision={"mode": "bf16"}, gpusPerWorker=2))
    assignment = Assignment(name="a", namespace="b", uid="c", device="cuda", spec=fields)
    monkeypatch.setattr(early_check, "multiply", partial(multiply, [null_gpu(count=gpus)]))
    seconds, fault = asyncio.run(early_check.run(assignment, lambda: True))
    assert (seconds, fault.reason, words in fault.message) == (None, reason, True)
