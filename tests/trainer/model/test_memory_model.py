"""`mptj plan`'s numbers against the tensors of a real step."""

import pytest

from mptj_api.sizing.memory import Deployment
from mptj_cli.plan import model_shape
from tests.trainer import plants, probes
from tests.trainer.harness import attempt, train

WIDE = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 344}
GROUPED = {"num_hidden_layers": 3, "hidden_size": 64, "num_attention_heads": 8}
GROUPED |= {"num_key_value_heads": 2, "intermediate_size": 256, "tie_word_embeddings": True}
DEEP = {"num_hidden_layers": 6, "head_dim": 32, "vocab_size": 1024}


@pytest.mark.parametrize(
    ("config", "mode", "checkpointing", "ranks"),
    [
        (WIDE, "bf16", "none", 1),
        (GROUPED, "bf16", "none", 2),
        (DEEP, "fp32", "none", 1),
        (GROUPED, "bf16", "selective", 1),
        (DEEP, "bf16", "full", 1),
    ],
)
def test_the_plan_matches_a_real_step(new_spec, tmp_path, config, mode, checkpointing, ranks):
    spec = new_spec(
        model={"config": config},
        data={"sequenceLength": 64},
        training={"steps": 2, "globalBatchSize": 4 * ranks},
        precision={"mode": mode},
        sharding={"activationCheckpointing": checkpointing},
    )
    train(spec, probes.record_memory(tmp_path), ranks=ranks)
    real = plants.recorded(tmp_path)[-1]
    deployment = Deployment(spec, model_shape(spec), mode, ranks, memory=2**34, device="cpu")
    planned = deployment.footprint(4, checkpointing)
    for part in ("weights", "gradients", "optimizer"):
        assert getattr(planned, part) == real[part]
    assert planned.activations == pytest.approx(real["activations"], rel=0.2)


def test_a_model_that_cannot_fit_is_refused_before_it_is_allocated(new_spec):
    spec = new_spec(model={"preset": "70b", "config": None})
    run = attempt(spec.but(model=spec.model.but(config={"intermediate_size": 2**18})))
    assert run.ending.reason == "BadInput"
    assert "Weights, gradients and optimizer state take" in run.ending.message


def test_no_rank_holds_the_model_before_it_is_sharded(new_spec, tmp_path):
    train(new_spec(training={"steps": 1}), probes.record_largest_before_sharding(tmp_path))
    assert plants.recorded(tmp_path) == [0]
