"""Steps at real sizes: their memory beside the plan's, their graphs, waits and collectives."""

import math

import pytest

from mptj_api.sizing import host
from mptj_api.sizing.hardware import GIB
from tests.null_gpu import jobs
from tests.null_gpu.full_size import PASSES, run_as_planned, run_steps


def assert_tuned(plan, measured):
    steady = measured.steady
    assert measured.steps[0]["graphs"] >= 2, "the blocks and the loss are compiled"
    assert measured.steps[0]["host_waits"] > 0, "the first step is waited for"
    assert (steady["graphs"], steady["graph_breaks"], steady["host_waits"]) == (0, 0, 0)
    assert ("flexAttention" in measured.setup.optimisations) == plan.packed
    staged = 12 * plan.shape.parameters / plan.layout.shards
    assert measured.steps[0]["pinned_bytes"] == pytest.approx(staged, rel=0.02)
    assert_collectives(plan, measured)


def assert_collectives(plan, measured):
    """Under `full`, a block is gathered for each direction, but the last is kept for its second."""
    shape, steady = plan.shape, measured.steady
    if plan.layout.ranks == 1:
        assert steady["all_gathers"] == steady["reduce_scatters"] == steady["all_reduces"] == 0
        return
    passes = min(math.ceil(plan.rows_per_rank / measured.setup.micro_batch_size), PASSES)
    in_fp8 = "fp8AllGather" in measured.setup.optimisations
    blocks = passes * (2 * shape.layers - 1)
    outer = 1 if shape.tied else 2
    gathered = blocks * shape.block * (1 if in_fp8 else 2) + 2 * shape.outside_blocks
    assert steady["all_gathers"] == blocks + outer
    assert steady["all_gather_bytes"] == pytest.approx(gathered, rel=0.01)
    assert steady["reduce_scatters"] == passes * (shape.layers + outer)
    assert steady["reduce_scatter_bytes"] == pytest.approx(passes * 4 * shape.parameters, rel=0.01)
    assert steady["all_reduces"] == 1 + in_fp8, "the loss and the norm; the scales of all weights"
    assert steady["all_reduce_bytes"] < 4096


@pytest.mark.parametrize(
    ("preset", "ranks", "mode", "packed"),
    [
        ("70b", 24, "bf16", False),
        ("70b", 64, "bf16", True),
        ("70b", 32, "fp8", True),
        ("8b", 2, "bf16", False),
        ("8b", 8, "bf16", False),
        ("8b", 8, "fp8", True),
        ("1b", 1, "bf16", False),
        ("1b", 8, "bf16", True),
        ("1b", 1, "fp8", False),
        ("1b", 2, "fp8", True),
    ],
)
def test_a_steady_step_is_as_planned(tmp_path, preset, ranks, mode, packed):
    spec = jobs.llama(tmp_path, preset, ranks, mode, packed=packed)
    plan, measured = run_as_planned(spec, tmp_path, packed=packed)
    assert_tuned(plan, measured)
    if preset == "70b":
        assert 0 < measured.setup.recomputed_blocks < plan.shape.layers


def test_the_fp8_all_gather_leaves_no_weight_unsharded_for_the_backward_pass(tmp_path):
    """If torch stops heeding our partitioner, this takes 95 GiB."""
    spec = jobs.llama(
        *(tmp_path, "70b", 256, "fp8"),
        data={"sequenceLength": 2048},
        training={"microBatchSize": 1},
        sharding={"activationCheckpointing": "none"},
    )
    plan, measured = run_as_planned(spec, tmp_path)
    assert_tuned(plan, measured)
    assert "fp8AllGather" in measured.setup.optimisations
    assert measured.steady["allocated"] < 45 * GIB


def test_the_pretraining_example_in_fp8_computes_no_padding(tmp_path):
    spec = jobs.example("pretrain-h100", tmp_path)
    plan, measured = run_as_planned(spec, tmp_path)
    assert_tuned(plan, measured)
    assert plan.rows_per_rank % measured.setup.micro_batch_size == 0


def test_the_chat_example_on_a100s(tmp_path):
    spec = jobs.example("finetune-chat-a100", tmp_path, training={"epochs": 100})
    assert_tuned(*run_as_planned(spec, tmp_path, packed=True, sm=80))


@pytest.mark.parametrize(
    ("mode", "packed", "changes"),
    [
        ("fp32", False, {}),
        ("bf16", True, {}),
        ("fp8", False, {"training": {"globalBatchSize": 16}, "sharding": {"strategy": "gradOp"}}),
        ("bf16", False, {"sharding": {"strategy": "none"}}),
        ("bf16", False, {"sharding": {"strategy": "none"}, "precision": {"reduceDtype": "bf16"}}),
        ("bf16", False, {"workers": 2, "sharding": {"strategy": "hybrid"}}),
    ],
    ids=["fp32", "dense-mask", "one-pass", "replicated", "replicated-16-bit", "hybrid"],
)
def test_the_plan_knows_a_round_that_could_not_compile(tmp_path, mode, packed, changes):
    spec = jobs.llama(tmp_path, "1b", 8, mode, packed=packed, **changes)
    _, measured = run_as_planned(spec, tmp_path, packed=packed, without=["compile"])
    assert (measured.steps[0]["graphs"], measured.steady["host_waits"]) == (0, 0)


def test_offloading_pins_what_the_plan_says(tmp_path):
    spec = jobs.llama(
        *(tmp_path, "1b", 64), training={"compile": False}, sharding={"cpuOffload": True}
    )
    plan, measured = run_as_planned(spec, tmp_path)
    in_device_memory = spec.but(sharding=spec.sharding.but(cpu_offload=False))
    more = host.memory_bytes(spec, plan.shape) - host.memory_bytes(in_device_memory, plan.shape)
    pinned = spec.gpus_per_worker * measured.steady["pinned_bytes"]
    batches = spec.gpus_per_worker * 8 * 2**20
    assert more / 2 <= pinned <= more / 2 + batches, "weights and gradients, but not moments"


def test_fixed_segments_would_flush_the_allocator(tmp_path):
    spec = jobs.llama(tmp_path, "70b", 48)
    fixed = run_steps(spec, tmp_path, without=["expandableSegments"]).steady
    assert fixed["flushes"] > 0
