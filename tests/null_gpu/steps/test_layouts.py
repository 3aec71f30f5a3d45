"""Long rows and large mixtures of experts, at their real sizes, in the layouts that they get."""

from contextlib import closing
from dataclasses import replace

import pytest

from mptj_api.sizing.cost import step_traffic
from mptj_api.sizing.hardware import GIB
from tests.null_gpu import jobs
from tests.null_gpu.device import even_routing, null_gpu
from tests.null_gpu.full_size import PASSES, run_as_planned, run_steps
from tests.trainer import plants, reference
from tests.trainer.harness import column, from_folder
from tests.trainer.layouts.models import widest
from tests.trainer.snapshots.crew import Crew, at_every_step

MANY_EPOCHS = {"training": {"epochs": 1000}}


def assert_steady(plan, measured):
    """Only spread experts make the host wait: for their tokens' counts, forward and backward."""
    steady = measured.steady
    passes = min(plan.rows_per_rank // measured.setup.micro_batch_size, PASSES)
    waits = 2 * passes * plan.shape.layers if plan.expert > 1 else 0
    assert "compile" in measured.setup.optimisations
    assert (steady["graphs"], steady["graph_breaks"], steady["host_waits"]) == (0, 0, waits)
    assert 2 <= measured.steps[0]["graphs"] <= 6, "blocks of one kind share a graph"


@pytest.mark.parametrize(("length", "tiled"), [(2**17, None), (2**20, True)])
def test_8b_splits_a_long_row_over_one_worker_with_nothing_on_the_host(tmp_path, length, tiled):
    plan, measured = run_as_planned(jobs.long_rows(tmp_path, length, rows=2), tmp_path)
    setup = measured.setup
    assert (setup.layout.context, setup.tiled_mlps, setup.offloaded_blocks) == (8, tiled, None)
    assert not tiled or "contextParallel" not in setup.optimisations, "it can't be left out"
    assert (measured.pass_seconds > 300) == (length == 2**20), (
        "the agent must allow for such a pass"
    )
    assert_steady(plan, measured)


@plants.plant
def host_of(size):
    plants.around("mptj_trainer.ranks.cgroups:host_memory_bytes", lambda _: size)


def test_a_worker_that_could_not_hold_the_inputs_is_refused(tmp_path):
    spec = jobs.long_rows(tmp_path, 4_100_000, rows=2)
    with pytest.raises(AssertionError, match=r"a worker needs 10\d\d GiB, and has 512\. Raise"):
        run_steps(spec, tmp_path, host_of(512 * GIB))


def test_a_trial_that_would_outgrow_the_host_only_runs_out_of_memory(tmp_path):
    spec = jobs.long_rows(tmp_path, 4_100_000, rows=2)
    with pytest.raises(AssertionError, match="OutOfMemory: OutOfMemoryError: The GPUs would run"):
        run_steps(spec, tmp_path, host_of(512 * GIB), without=["cudnnAttention"])


@pytest.mark.parametrize(("ranks", "with_cudnn"), [(2, True), (3, False)])
def test_cudnn_gets_no_mask_whose_length_the_split_has_padded(tmp_path, ranks, with_cudnn):
    source = reference.save_model(tmp_path / "model", "mistral", sliding_window=64, head_dim=64)
    spec = jobs.llama(
        *(tmp_path, None, ranks),
        model=from_folder(source),
        data={"sequenceLength": 768, "packing": False},
        training={"compile": False},
        sharding={"contextParallel": ranks},
    )
    assert ("cudnnAttention" in run_steps(spec, tmp_path).setup.optimisations) == with_cudnn


@plants.plant
def record_ticks(folder):
    def train(original, *args, **kwargs):
        plants.record(folder, "step")
        return original(*args, **kwargs)

    plants.around("mptj_trainer.step.stepper:Stepper.train", train)
    plants.around("mptj_trainer.ranks.channel:Channel.tick", lambda _, c: plants.record(folder, 1))


def test_a_long_pass_reports_work_at_each_block(tmp_path):
    (ticks := tmp_path / "ticks").mkdir()
    run_steps(jobs.long_rows(tmp_path, 2**20, rows=1), tmp_path, record_ticks(ticks))
    *_, in_a_step, _ = "".join(map(str, plants.recorded(ticks))).split("step")
    assert len(in_a_step) > 2 * 32


def test_the_longest_row_of_8b_on_one_worker_keeps_its_blocks_inputs_on_the_host(tmp_path):
    """The card is so full that the allocator flushes, which a step of that length won't notice."""
    spec = jobs.long_rows(tmp_path, 4_100_000, rows=2)
    plan, measured = run_as_planned(spec, tmp_path, flushes=True, planted=[host_of(1200 * GIB)])
    assert measured.setup.offloaded_blocks == plan.shape.layers
    staged = 12 * plan.shape.parameters / plan.layout.shards
    offloaded = plan.shape.layers * plan.rank.block_input_bytes(1)
    assert measured.steady["pinned_bytes"] == pytest.approx(staged + offloaded, rel=0.02)


@pytest.mark.parametrize(
    ("name", "ranks", "expert"),
    [("qwen3-30b-a3b", 16, 8), ("gpt-oss-20b", 16, 1), ("qwen3-235b-a22b", 128, 32)],
)
def test_a_mixture_trains_in_full(tmp_path, name, ranks, expert):
    plan, measured = run_as_planned(jobs.mixture(tmp_path, name, ranks), tmp_path)
    assert measured.setup.layout.expert == expert
    assert_steady(plan, measured)
    plain = replace(plan, expert=1)
    in_plain_fsdp = step_traffic(plain, plain.choose()).of_worker
    assert expert == 1 or measured.setup.sent_bytes < 0.7 * in_plain_fsdp


def test_the_long_context_example_packs_chats_into_split_rows(tmp_path):
    spec = jobs.example("long-context", tmp_path, **MANY_EPOCHS)
    plan, measured = run_as_planned(spec, tmp_path, packed=True)
    assert (plan.context, "flexAttention" in measured.setup.optimisations) == (8, True)
    assert_steady(plan, measured)


def test_the_mixture_example_spreads_its_experts_in_fp8(tmp_path):
    spec = jobs.example("mixture-of-experts", tmp_path, **MANY_EPOCHS)
    plan, measured = run_as_planned(spec, tmp_path, packed=True)
    assert {"expertParallel", "fp8Experts"} <= set(measured.setup.optimisations)
    assert_steady(plan, measured)


def test_a_crash_leads_to_another_layout_from_memory_and_to_an_export(tmp_path):
    small = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 6}
    small |= {"num_key_value_heads": 2, "num_experts": 8, "vocab_size": 512}
    training = {"steps": 4, "globalBatchSize": 2, "logEverySteps": 1, "compile": False}
    spec = jobs.mixture(tmp_path, "qwen3-30b-a3b", 1, small, training=training)
    planted = null_gpu(), even_routing(), at_every_step(), widest()
    with closing(Crew(spec, *planted, device="cuda")) as crew:
        workers = crew.hire(3)
        crew.play(workers, plants.fault_at(3, "raise"))
        crew.lose(workers.pop())
        resumed = crew.play(workers)
    assert resumed.ending.reason == "Completed", resumed.ending
    assert (resumed.setup.resumed_from_step, resumed.setup.from_snapshot) == (2, True)
    widths = [(each["context"], each["expert"]) for each in column(spec, "layout")]
    assert widths == [(3, 3), (3, 3), (2, 2), (2, 2)]
    assert (tmp_path / "output/model/config.json").exists()
