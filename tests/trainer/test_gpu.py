"""The same checks on CUDA and NCCL, with the defaults that only a GPU gets."""

import json

import pytest
import torch

from benchmarks.product import require_tuned
from mptj_api.protocol.down import Optimisation
from mptj_trainer.model.fp8 import grouped
from tests.trainer import plants, probes, reference
from tests.trainer.harness import attempt, column, from_folder, history, merged, train
from tests.trainer.layouts.models import squeezed, widest
from tests.trainer.snapshots.crew import at_every_step
from tests.trainer.training import noise

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

CONFIG = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512}
JOB = {
    "model": {"config": CONFIG},
    "data": {"sequenceLength": 128, "evalFraction": 0.01},
    "training": {"steps": 60, "globalBatchSize": 16, "learningRate": 1e-3, "warmupSteps": 10},
}


def on_gpus(spec, *planted, needing=(), faults=0):
    """A job that must succeed with nothing given up, and with no faults but those planted."""
    run = attempt(spec, *planted, device="cuda", ranks=min(torch.cuda.device_count(), 2))
    print(*run.lines, sep="\n")
    require_tuned(run.job, Optimisation.COMPILE, *needing)
    assert (run.decision.verdict, len(run.lines)) == ("succeed", faults), run.ending
    assert len(run.heard("preflight_seconds")) == 1, "the card passes the preflight, once"
    return run


@pytest.fixture(scope="module")
def on_cpu(new_spec):
    spec = new_spec(**JOB)
    train(spec)
    return history(spec)[-1]["eval_loss"]


@pytest.mark.parametrize("mode", ["fp32", "bf16", "fp16", "fp8"])
def test_each_mode_ends_within_two_percent_of_the_cpu(new_spec, on_cpu, mode):
    fallback = "bf16" if mode == "fp8" else "none"
    spec = new_spec(**JOB, precision={"mode": mode, "fallback": fallback})
    capability = torch.cuda.get_device_capability()
    lacks_fp8 = mode == "fp8" and capability < (8, 9)
    expected = {
        Optimisation.CUDNN_ATTENTION: mode != "fp32" and capability >= (9, 0),
        Optimisation.FP8_ALL_GATHER: (
            mode == "fp8" and not lacks_fp8 and torch.cuda.device_count() > 1
        ),
    }
    run = on_gpus(spec, needing=[name for name, applies in expected.items() if applies])
    assert set(column(spec, "precision")) == {"bf16" if lacks_fp8 else mode}
    assert run.job.report.progress.gpu_memory_peak_bytes > 0
    assert history(spec)[-1]["eval_loss"] == pytest.approx(on_cpu, rel=0.02)


def test_the_measures_for_long_rows_change_nothing(new_spec, on_cpu, tmp_path):
    """With two GPUs, rows are split too."""
    spec = new_spec(**JOB)
    on_gpus(spec, squeezed(tmp_path), widest())
    assert plants.recorded(tmp_path)
    assert history(spec)[-1]["eval_loss"] == pytest.approx(on_cpu, rel=0.02)


@pytest.mark.parametrize(("offload", "snapshots"), [(True, False), (True, True), (False, True)])
def test_cpu_offload_and_a_crash_change_nothing(new_spec, on_cpu, tmp_path, offload, snapshots):
    spec = new_spec(
        **JOB,
        sharding={"cpuOffload": offload},
        output={"checkpointEverySteps": 20},
        recovery={"snapshots": snapshots},
    )
    crash = plants.fault_at(30, "SIGKILL", once=tmp_path / "x")
    run = on_gpus(spec, at_every_step(), crash, faults=1)
    assert [setup.resumed_from_step for setup in run.heard("setup")] == [0, 29 if snapshots else 20]
    assert history(spec)[-1]["eval_loss"] == pytest.approx(on_cpu, rel=0.02)


@pytest.mark.parametrize("recomputed", ["selective", "full"])
def test_compiled_rowwise_fp8_learns_for_100_steps_with_recomputation(new_spec, recomputed):
    """Recomputed values that round otherwise give a flat loss, and NaN after about 40 steps."""
    job = merged(JOB, {"training": {"steps": 100}})
    precision = {"mode": "fp8", "fallback": "bf16", "fp8": {"recipe": "rowwise"}}
    spec = new_spec(**job, precision=precision, sharding={"activationCheckpointing": recomputed})
    on_gpus(spec)
    train(in_fp32 := new_spec(**job))
    last, has_fp8 = history(spec)[-1], torch.cuda.get_device_capability() >= (8, 9)
    assert (last["step"], last["precision"]) == (100, "fp8" if has_fp8 else "bf16")
    assert set(last["skipped_steps"].values()) == {0}
    assert last["eval_loss"] == pytest.approx(history(in_fp32)[-1]["eval_loss"], rel=0.02)


@pytest.mark.parametrize(("mode", "targets"), [("bf16", 1), ("fp8", 1), ("fp8", 256)])
def test_the_rounding_of_real_kernels_is_within_a_replays_tolerance(
    new_spec, tmp_path, mode, targets
):
    """Every step is replayed, and the partners run uncompiled kernels, so one card is enough."""
    spec = new_spec(
        model={"config": CONFIG | {"num_hidden_layers": 12}},
        data=noise.replies(tmp_path, targets),
        training=JOB["training"] | {"logEverySteps": None},
        precision={"mode": mode, "fallback": "bf16" if mode == "fp8" else "none"},
    )
    run = on_gpus(spec, *noise.every_step_is_suspect(), noise.uncompiled_partners(tmp_path))
    worst = max(plants.recorded(tmp_path))
    print(f"The worst difference is {worst:.2f} of the tolerance.")
    assert 0 < worst <= 1
    assert [each.verdict == "hardware" for each in run.heard("suspect")] == [False] * 59
    assert set(history(spec)[-1]["skipped_steps"].values()) == {0}


def skip_without_fp8_experts():
    if not grouped.can_multiply_on(torch.device("cuda")):
        pytest.skip("torch has no grouped FP8 product for this card")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("counts", [[0, 7, 0, 1, 37, 0], [301, 0, 1, 1027]], ids=["few", "many"])
def test_the_experts_fp8_kernel_gives_what_a_cpu_emulates(counts, transposed):
    """Experts have any number of tokens, or none. FP8's own rounding would show as 0.04."""
    skip_without_fp8_experts()
    torch.manual_seed(0)
    ends, rows = torch.tensor(counts).cumsum(0).int(), sum(counts)
    # Rows of unlike sizes, so that a scale in the wrong place shows.
    tokens, gradient = (torch.randn(rows, n) * torch.randn(rows, 1).exp() for n in (528, 272))
    stack = torch.randn(len(counts), 272, 528) * torch.randn(len(counts), 272, 1).exp()
    stack = stack.mT.contiguous().mT if transposed else stack

    def results(product, device):
        leaves = [each.to(device, torch.bfloat16).requires_grad_() for each in (tokens, stack)]
        output = product(*leaves, ends.to(device))
        found = output, *torch.autograd.grad(output, leaves, gradient.to(output))
        return [each.detach().float().cpu() for each in found]

    emulated = results(grouped.grouped_product, "cpu")
    for product in (grouped.grouped_product, torch.compile(grouped.grouped_product)):
        for got, wanted in zip(results(product, "cuda"), emulated, strict=True):
            assert ((got - wanted).norm(dim=-1) <= 0.01 * wanted.norm(dim=-1)).all()


def test_experts_in_fp8_follow_the_cpu_in_fp32(new_spec, tmp_path):
    skip_without_fp8_experts()
    settings = reference.EXPERTS["qwen3_moe"] | {"head_dim": 64}
    model = from_folder(reference.save_model(tmp_path / "model", "qwen3_moe", **settings))
    spec = packed_chats(new_spec, tmp_path, model, mode="fp8")
    on_gpus(spec, widest(), needing=[Optimisation.FP8_EXPERTS])
    train(in_fp32 := packed_chats(new_spec, tmp_path, model))
    assert column(spec, "loss") == pytest.approx(column(in_fp32, "loss"), rel=0.02)
    assert column(spec, "expert_load") == pytest.approx(column(in_fp32, "expert_load"), rel=0.1)


def test_ranks_are_forked_warm(new_spec, tmp_path):
    """A rank that is spawned cold, because some import has started CUDA, has no plants."""
    spec = new_spec(training={"steps": 1, "compile": False})
    train(spec, probes.record_graphs(tmp_path), device="cuda")
    assert plants.recorded(tmp_path), f"the job ran without {Optimisation.WARM_FORK}"


def packed_chats(new_spec, folder, model, **precision):
    """Three steps of a job on a pretrained model, with many chats in each row."""
    rows = ({"prompt": f"{n} squared?", "completion": str(n * n)} for n in range(60))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return new_spec(
        model=model,
        data={"train": [{"uri": str(folder / "rows.jsonl")}], "sequenceLength": 256},
        training={"steps": 3, "globalBatchSize": 2, "schedule": "constant", "learningRate": 1e-3},
        precision=precision,
    )


def test_flex_attention_keeps_packed_chats_apart(new_spec, tmp_path):
    folder = reference.save_model(tmp_path / "model", head_dim=64)
    spec = packed_chats(new_spec, tmp_path, from_folder(folder), tf32=False)
    on_gpus(spec, needing=[Optimisation.FLEX_ATTENTION])
    assert column(spec, "loss") == pytest.approx(reference.plain_loop(spec, tmp_path)[0], abs=2e-3)


@pytest.mark.parametrize(
    ("model_type", "more"),
    [("qwen3", {"lora": {}}), ("qwen3_moe", {}), ("gemma2", {})],
    ids=["lora", "experts", "capped-scores"],
)
def test_fine_tuning_in_bf16_follows_the_cpu_in_fp32(new_spec, tmp_path, model_type, more):
    settings = reference.EXPERTS.get(model_type, {}) | {"head_dim": 64}
    model = from_folder(reference.save_model(tmp_path / "model", model_type, **settings), **more)
    on_gpus(spec := packed_chats(new_spec, tmp_path, model, mode="bf16"))
    train(in_fp32 := packed_chats(new_spec, tmp_path, model))
    assert column(spec, "loss") == pytest.approx(column(in_fp32, "loss"), rel=0.01)
    assert column(spec, "grad_norm") == pytest.approx(column(in_fp32, "grad_norm"), rel=0.1)
