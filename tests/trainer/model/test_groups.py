"""Which weights FSDP holds, and when each group's gradients are reduced."""

import pytest
from torch.distributed.tensor import DTensor

from tests.trainer import plants, probes, reference
from tests.trainer.harness import column, from_folder, train

CONSTANT = {"steps": 3, "schedule": "constant", "learningRate": 1e-3, "microBatchSize": 2}


@plants.plant
def record_held_by_fsdp(folder):
    def shard(original, *args, **kwargs):
        sharded = original(*args, **kwargs)
        held = (name for name, each in sharded.parameters.items() if isinstance(each, DTensor))
        plants.record(folder, sorted({"pair" if ".lora_" in name else "base" for name in held}))
        return sharded

    plants.around("mptj_trainer.training.assembly:shard", shard)


@pytest.mark.parametrize(
    ("mode", "lora", "ranks", "held"),
    [
        ("bf16", {}, 1, ["pair"]),
        ("bf16", {}, 2, ["base", "pair"]),
        ("bf16", None, 1, ["base"]),
        ("fp32", None, 1, []),
    ],
)
def test_fsdp_holds_only_what_it_gathers_or_casts(new_spec, tmp_path, mode, lora, ranks, held):
    folder = reference.save_model(tmp_path / "model")
    spec = new_spec(
        model=from_folder(folder, lora=lora), training={"steps": 1}, precision={"mode": mode}
    )
    train(spec, record_held_by_fsdp(tmp_path), ranks=ranks)
    assert plants.recorded(tmp_path) == [held] * ranks


@pytest.mark.parametrize("strategy", ["full", "none"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_head_trains_as_in_a_plain_loop_and_is_reduced_first_unless_tied(
    new_spec, tmp_path, tied, strategy
):
    folder = reference.save_model(tmp_path / "model", tie_word_embeddings=tied)
    spec = new_spec(model=from_folder(folder), training=CONSTANT, sharding={"strategy": strategy})
    train(spec, probes.record_calls(tmp_path), ranks=2)
    losses, norms = reference.plain_loop(spec, tmp_path)
    assert column(spec, "loss") == pytest.approx(losses, abs=1e-5)
    assert column(spec, "grad_norm") == pytest.approx(norms, rel=1e-4)
    calls = plants.recorded(tmp_path, of_rank=0)
    first = next(size for name, _, size in calls if "reduce" in name and size > 4096)
    head = 4 * reference.SIZES["vocab_size"] * reference.SIZES["hidden_size"]
    assert (first == pytest.approx(head, abs=4)) != tied
