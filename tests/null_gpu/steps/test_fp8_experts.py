"""Experts in FP8. torch's own checks of the kernel's operands run here, though no kernel does."""

from collections import Counter

import pytest
from torch.profiler import ProfilerActivity, profile

from tests.null_gpu import jobs
from tests.null_gpu.full_size import PASSES, run_steps
from tests.trainer import plants, reference
from tests.trainer.harness import from_folder
from tests.trainer.probes import TRAIN

BLOCKS = 2


@plants.plant
def record_kernels(folder):
    """For each step: the grouped products in FP8 and in BF16."""

    def train(original, *args, **kwargs):
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            result = original(*args, **kwargs)
        calls = Counter(event.name for event in profiler.events())
        plants.record(folder, [calls["aten::_scaled_grouped_mm"], calls["aten::_grouped_mm"]])
        return result

    plants.around(TRAIN, train)


def measure(folder, ranks=2, *, sharding, compiled=True, model=None, **options):
    sizes = reference.EXPERTS["qwen3_moe"] | {"num_hidden_layers": BLOCKS}
    source = reference.save_model(folder / "model", "qwen3_moe", **sizes)
    spec = jobs.llama(
        folder,
        None,
        ranks,
        "fp8",
        model=from_folder(source, **model or {}),
        data={"sequenceLength": 128},
        training={"compile": compiled, "microBatchSize": 4},
        precision={"fp8": {"exclude": ["self_attn.*"]}},
        sharding=sharding,
    )
    (calls := folder / "calls").mkdir()
    return run_steps(spec, folder, record_kernels(calls), **options), plants.recorded(calls)[-1]


@pytest.mark.parametrize(("recomputed", "in_fp8"), [("selective", 4), ("full", 6)])
def test_compiled_steps_call_the_kernel_with_no_break_bypass_or_wait(tmp_path, recomputed, in_fp8):
    sharding = {"activationCheckpointing": recomputed, "expertParallel": 1}
    measured, calls = measure(tmp_path, sharding=sharding)
    assert {"compile", "fp8Experts"} <= {*measured.setup.optimisations}
    assert calls == [PASSES * BLOCKS * in_fp8, PASSES * BLOCKS * 2]
    steady = measured.steady
    assert steady["cache_bypasses"] == 0
    assert (steady["graph_breaks"], steady["graphs"], steady["host_waits"]) == (0, 0, 0)


def test_frozen_experts_take_no_product_in_bf16(tmp_path):
    sharding = {"activationCheckpointing": "none", "expertParallel": 1}
    _, calls = measure(tmp_path, 3, sharding=sharding, compiled=False, model={"lora": {}})
    assert calls == [PASSES * BLOCKS * 4, 0]


def test_a_card_without_the_kernel_keeps_its_experts_in_bf16(tmp_path):
    measured, calls = measure(tmp_path, sharding={"expertParallel": 1}, compiled=False, sm=100)
    assert (measured.setup.precision, calls[0]) == ("fp8", 0)
    assert "fp8Experts" not in measured.setup.optimisations
