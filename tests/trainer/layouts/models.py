"""Tiny models of each kind that a layout must serve, and jobs on them."""

import json
from dataclasses import replace
from pydoc_data.topics import topics

import pytest

from tests.trainer import plants, reference
from tests.trainer.harness import column, from_folder, merged, play_round

LENGTH = 61
"""No width divides it."""
EXPERTS_OF_A_RANK = "mptj_trainer.parallel.experts:_Kind.run"
_STOPS_AT_ONCE = plants.set_attribute("mptj_trainer.loop.steps:_LONG_STEP_SHARE_OF_GRACE", 0)
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_NO_BALANCING = {"router_aux_loss_coef": 0.0}
MODELS = {
    "dense": ("llama", {}),
    "windowed": ("mistral", {"sliding_window": 7, "num_key_value_heads": 1}),
    "hybrid": (
        "qwen3_5_text",
        {"layer_types": ["linear_attention", "full_attention"]}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    ),
    "experts": ("qwen3_moe", reference.EXPERTS["qwen3_moe"] | {"num_experts": 7} | _NO_BALANCING),
    "sinks": (
        "gpt_oss",
        {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 7} | _NO_BALANCING,
    ),
}


def save(folder, kind, **changes):
    """Return a job's `model`."""
    model_type, settings = MODELS[kind]
    settings = _HEADS | {"initializer_range": 0.1} | settings | changes
    return from_folder(reference.save_model(folder / kind, model_type, **settings))


def chats(folder):
    """Return a job's `data`: chats of unlike lengths, two or so to a row."""
    words = " ".join(topics.values()).encode("ascii", "ignore").decode().split()
    turns = ({"prompt": str(n), "completion": words[n][:14]} for n in range(400))
    (folder / "chats.jsonl").write_text("".join(json.dumps(turn) + "\n" for turn in turns))
    return {"train": [{"uri": str(folder / "chats.jsonl")}], "sequenceLength": LENGTH}


def job(new_spec, folder, kind, steps, **changes):
    """A hybrid model can't keep chats apart, so it gets text."""
    data = {"sequenceLength": LENGTH} if kind == "hybrid" else chats(folder)
    training = {"steps": steps, "schedule": "constant", "learningRate": 3e-4, "globalBatchSize": 5}
    fields = {"model": save(folder, kind), "data": data, "training": training}
    return new_spec(**merged(fields, changes))


def in_layout(spec, context=None, expert=None):
    return spec.but(sharding=spec.sharding.but(context_parallel=context, expert_parallel=expert))


def take_through(spec, layouts, *planted):
    """Give each of `layouts`, as ranks and two widths, a round of one step. The last finishes."""
    for step, (ranks, *widths) in enumerate(layouts, 1):
        stop = [_STOPS_AT_ONCE, plants.stop_after(step)] if step < len(layouts) else []
        (report,) = play_round(in_layout(spec, *widths), *stop, *planted, ranks=ranks)
        assert report.ending.reason in ("Stopped", "Completed"), report.ending
        assert (report.setup.layout.context, report.setup.layout.expert) == tuple(widths)
        assert report.setup.resumed_from_step == step - 1


def assert_same(spec, losses, norms):
    assert column(spec, "loss") == pytest.approx(losses, abs=1e-5)
    assert column(spec, "grad_norm") == pytest.approx(norms, rel=1e-5)


@plants.plant
def widest():
    """Every axis spans all ranks, which no tiny model would gain from."""
    plants.around(
        "mptj_api.sizing.search:_doubted_seconds",
        lambda _original, plan: -plan.deployment.context * plan.deployment.expert,
    )


@plants.plant
def squeezed(folder):
    """All that the longest rows get, on any device. Each input that returns is recorded."""

    def choose(original, deployment, *args):
        layers = deployment.shape.layers
        lean = {"checkpointing": "full", "recomputed_blocks": layers}
        return replace(original(deployment, *args), **lean, tiled=True, offloaded_blocks=layers)

    def unpack(original, offload, packed):
        if isinstance(packed, tuple):
            plants.record(folder, "returned")
        return original(offload, packed)

    plants.around("mptj_api.sizing.memory:Deployment.choose", choose)
    plants.around("mptj_trainer.parallel.long_rows:InputOnHost._unpack", unpack)
