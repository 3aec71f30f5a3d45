"""What a job may ask for gives the same run with split rows and experts as on one rank."""

import pytest
import torch

from tests.trainer import plants, reference
from tests.trainer.harness import column, history, merged, play_round, train
from tests.trainer.layouts.models import EXPERTS_OF_A_RANK, in_layout, job, save, squeezed
from tests.trainer.plants import around, plant

EVALUATED = {"data": {"evalFraction": 0.05}, "training": {"evalEverySteps": 2}}
LORA = {"model": {"lora": {"rank": 4}}}
FEATURES = {
    "balancing-and-evaluation": ("experts", EVALUATED, 3, (3, 3)),
    "lora": ("experts", merged(LORA, EVALUATED), 2, (2, 2)),
    "unpacked": ("dense", {"data": {"packing": False, "sequenceLength": 600}}, 2, (2, 1)),
    "replicas": ("experts", {"sharding": {"strategy": "none"}}, 2, (2, 1)),
    "kept-weights": ("experts", {"sharding": {"strategy": "gradOp"}}, 2, (2, 2)),
    "offloaded-state": ("experts", {"sharding": {"cpuOffload": True}}, 2, (2, 2)),
    "selective": ("experts", {"sharding": {"activationCheckpointing": "selective"}}, 2, (2, 2)),
    "recomputed": ("hybrid", {"sharding": {"activationCheckpointing": "full"}}, 2, (2, 1)),
}


def pair(new_spec, folder, kind, changes):
    """Two jobs that differ in their output alone, with a balancing loss if they have experts."""
    changes = merged({"training": {"microBatchSize": 2}}, changes)
    specs = [job(new_spec, folder, kind, 3, **changes) for _ in range(2)]
    if kind == "experts":
        save(folder, kind, router_aux_loss_coef=0.5)
    return specs


def assert_close(spec, alone, tolerance=1e-5):
    for key in ("loss", "grad_norm", "eval_loss", "tokens"):
        found, wanted = ([line.get(key, 0) for line in history(each)] for each in (spec, alone))
        assert found == pytest.approx(wanted, rel=tolerance), key


def exported(spec):
    return reference.tensors_in(f"{spec.output.uri}/model")


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_gives_one_ranks_run_and_model(new_spec, tmp_path, name):
    kind, changes, ranks, widths = FEATURES[name]
    alone, spec = pair(new_spec, tmp_path, kind, changes)
    train(alone)
    train(in_layout(spec, *widths), ranks=ranks)
    assert_close(spec, alone)
    torch.testing.assert_close(exported(spec), exported(alone), atol=1e-4, rtol=0)


def test_each_worker_of_a_hybrid_job_spreads_its_own_experts(new_spec, tmp_path):
    alone, spec = pair(new_spec, tmp_path, "experts", {"sharding": {"strategy": "hybrid"}})
    train(alone)
    reports = play_round(in_layout(spec, 4, 2), workers=2, ranks=2)
    assert [report.ending.reason for report in reports] == ["Completed"] * 2
    assert_close(spec, alone)


@pytest.mark.parametrize(("mode", "tolerance"), [("fp16", 3e-3), ("bf16", 2e-2), ("fp8", 0.1)])
def test_a_narrow_precision_differs_by_its_rounding_alone(new_spec, tmp_path, mode, tolerance):
    changes = {"precision": {"mode": mode}}
    if mode == "fp16":
        changes["precision"]["lossScale"] = {"initial": 256}
    alone, spec = pair(new_spec, tmp_path, "experts", changes)
    train(alone)
    train(in_layout(spec, 2, 2), ranks=2)
    assert_close(spec, alone, tolerance)
    assert set(column(spec, "skipped_steps")[-1].values()) == {0}


@plant
def traced_without_kernels():
    """The compiler's front end and its backward graphs. Its CPU kernels would take minutes."""
    around("torch:compile", lambda real, function, **_: real(function, backend="aot_eager"))


@pytest.mark.parametrize("recomputed", ["none", "selective"])
def test_traced_blocks_keep_their_exchanges(new_spec, tmp_path, recomputed):
    changes = {"sharding": {"activationCheckpointing": recomputed}}
    alone, spec = pair(new_spec, tmp_path, "experts", changes)
    train(alone)
    spec = in_layout(spec.but(training=spec.training.but(compile=True)), 2, 2)
    (setup,) = train(spec, traced_without_kernels(), ranks=2).heard("setup")
    assert "compile" in setup.optimisations
    assert_close(spec, alone)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "traced"])
def test_tiled_mlps_and_inputs_on_the_host_change_no_result(new_spec, tmp_path, compiled):
    alone, spec = pair(new_spec, tmp_path, "dense", {})
    train(alone)
    spec = in_layout(spec.but(training=spec.training.but(compile=compiled)), 2, 1)
    run = train(spec, squeezed(tmp_path), traced_without_kernels(), ranks=2)
    assert run.heard("setup")[0].tiled_mlps
    assert len(plants.recorded(tmp_path, 0)) >= 3 * 3 * 2, "steps, by passes, by blocks"
    assert_close(spec, alone)


@plant
def record_arrivals(folder):
    def run(original, kind, rows, *args):
        plants.record(folder, len(rows) - 1)
        return original(kind, rows, *args)

    around(plants.STEP, lambda step, *args: around(EXPERTS_OF_A_RANK, run) or step(*args))


def test_padding_goes_to_no_expert(new_spec, tmp_path):
    """Two of the three ranks have only padding, all of which would choose the same experts."""
    spec = job(new_spec, tmp_path, "experts", 1, training={"globalBatchSize": 1})
    train(in_layout(spec, 1, 3), record_arrivals(tmp_path), ranks=3)
    (targets,) = reference.batch_of(spec, reference.corpus_of(spec, tmp_path), 1).targets
    tokens = (targets != -100).nonzero()[0].max() + 1
    assert sum(plants.recorded(tmp_path)) == tokens * 2 * 2 * 2, "choices, blocks and directions"


def test_a_vocabulary_as_large_as_a_row_is_long_is_not_cut(new_spec, tmp_path):
    """LoRA's marker rows come from a module, whose output then looks like a table of positions."""
    spec = job(new_spec, tmp_path, "dense", 1, **merged(LORA, {"data": {"sequenceLength": 272}}))
    weights = reference.tensors_in(tmp_path / "dense")
    untrained = {name: weights[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    for table in untrained.values():
        table[256:] = 0
    reference.change_tensors(tmp_path / "dense", untrained)
    run = train(in_layout(spec, 2, 1), ranks=2)
    assert any("those rows train too" in note for note in run.heard("note"))
