"""Jobs of well-known sizes on H100s, for tests of the choice of a layout."""

from dataclasses import replace

from mptj_api.sizing.hardware import GIB
from mptj_api.sizing.memory import Deployment
from mptj_api.sizing.shape import ExpertShape, Shape
from mptj_api.spec import JobSpec
from mptj_api.spec.presets import PRESETS


def mixture(*, layers, width, heads, inner, count, per_token):
    """Return the shape of a mixture like Qwen3's, with no shared experts."""
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151_936}
    each = 3 * width * inner
    one_expert = Shape.of(sizes | {"intermediate_size": inner})
    return replace(
        one_expert,
        parameters=one_expert.parameters + layers * (count - 1) * each,
        experts=ExpertShape(layers, count, per_token, each, unrouted=0, spreads=True),
        has_mlps=False,
    )


SHAPES = {name: Shape.of(config) for name, config in PRESETS.items()} | {
    "30b-a3b": mixture(layers=48, width=2048, heads=32, inner=768, count=128, per_token=8),
    "235b-a22b": mixture(layers=94, width=4096, heads=64, inner=1536, count=128, per_token=8),
    "wide-blocks": mixture(layers=4, width=7168, heads=64, inner=2048, count=384, per_token=8),
}


def job(model="8b", *, workers=1, gpus=8, rows=256, length=4096, micro=None, gib=80, **sharding):
    training = {"steps": 1, "learningRate": 1, "globalBatchSize": rows, "microBatchSize": micro}
    spec = JobSpec.model_validate(
        {
            "workers": workers,
            "gpusPerWorker": gpus,
            "model": {"uri": "model"},
            "data": {"train": [{"uri": "data"}], "sequenceLength": length},
            "training": training,
            "sharding": sharding,
            "output": {"uri": "out"},
        }
    )
    return Deployment(spec, SHAPES[model], "bf16", workers, gib * GIB)
