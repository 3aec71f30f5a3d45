"""A model's sizes and its kinds of attention, as the memory model needs them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch.distributed.fsdp._fully_shard import _fsdp_common
from transformers import PretrainedConfig, PreTrainedModel

from mptj_api.errors import BadInputError
from mptj_api.sizing.shape import Bf16Shape, ExpertShape, LoraShape, Shape
from mptj_api.spec import JobSpec, ModelSpec
from mptj_trainer.model.balance import is_of_experts, mixtures, stacked_experts
from mptj_trainer.model.flex import takes_flex
from mptj_trainer.model.fp8.layers import excluded_layers, linear_layers
from mptj_trainer.model.lora import adapted_layers
from mptj_trainer.model.source.build import PLAIN_BUILD, ModelBuild
from mptj_trainer.model.source.parts import find_blocks
from mptj_trainer.model.source.vocabulary import further_tables

_SHAPE_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
    "vocab_size",
)


def _largest(config: PretrainedConfig, name: str) -> Any:
    """Return the largest value of a size over the layers, or None if no layer has it."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    found = (getattr(layer, name, None) for layer in layers)
    sizes = (size for each in found for size in (each if isinstance(each, list) else [each]))
    return max((size for size in sizes if size is not None), default=None)


def caps_scores(config: PretrainedConfig) -> bool:
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def shape_of(
    model: PreTrainedModel, spec: ModelSpec | None = None, build: ModelBuild = PLAIN_BUILD
) -> Shape:
    """Return the shape of a model that has no LoRA yet, with what `spec` will add."""
    config = model.config.get_text_config()
    names = (*_SHAPE_FIELDS, "sliding_window")
    sizes = {name: _largest(config, name) for name in names}
    head = model.get_output_embeddings()
    tied = head is not None and head.weight is model.get_input_embeddings().weight
    parameters = sum(parameter.numel() for parameter in model.parameters())
    shape = Shape.of(sizes | {"tie_word_embeddings": tied}, parameters)
    norms = sum(
        name.endswith("weight") and parameter.shape == (shape.width,)
        for name, parameter in model.named_parameters()
    )
    return replace(
        shape,
        norms=max(norms // shape.layers, shape.norms),
        norms_heads=any(name.endswith("q_norm") for name, _ in model.named_modules()),
        has_sdpa=config._attn_implementation != "eager",
        has_flex=takes_flex(model),
        lora=_lora_shape(model, spec, build, shape) if spec else None,
        experts=_expert_shape(model, shape),
    )


def job_shape(
    model: PreTrainedModel,
    spec: JobSpec,
    moved: Collection[str] = (),
    build: ModelBuild = PLAIN_BUILD,
) -> Shape:
    """Return a job's shape, with the layers that are excluded from FP8 or were `moved` out."""
    fp8 = spec.precision.fp8_settings
    layers = excluded_layers(model, fp8.exclude or ())
    if fp8.adaptive:
        layers |= {name: layer for name, layer in linear_layers(model).items() if name in moved}
    # Siblings of one width share their input.
    inputs = {(name.rpartition(".")[0], layer.in_features) for name, layer in layers.items()}
    in_bf16 = Bf16Shape(
        parameters=sum(layer.weight.numel() for layer in layers.values()),
        inputs=sum(width for _, width in inputs),
    )
    return replace(shape_of(model, spec.model, build), in_bf16=in_bf16 if layers else None)


def _expert_shape(model: PreTrainedModel, shape: Shape) -> ExpertShape | None:
    """Shared experts' widths follow from their parameters, as if each were a gated MLP."""
    blocks = find_blocks(model)
    if not (found := mixtures(blocks)):
        return None
    routed = shared = 0
    for name, child in (each for mixture in found for each in mixture.named_children()):
        size = sum(parameter.numel() for parameter in child.parameters())
        if is_of_experts(name, child):
            routed, shared = (
                (routed, shared + size) if "shared" in name else (routed + size, shared)
            )
    dense = sum(not mixtures([block]) for block in blocks)
    has_pools = hasattr(_fsdp_common, "ShardPlacementResult")  # torch 2.11 has none.
    return ExpertShape(
        blocks=len(found),
        count=(count := max(found.values())),
        per_token=_largest(model.config.get_text_config(), "num_experts_per_tok") or 1,
        each=routed // (len(found) * count),
        unrouted=round((shared / (3 * shape.width) + dense * shape.feed_forward) / len(blocks)),
        spreads=has_pools and len(stacked_experts(blocks)) == len(found),
    )


def _lora_shape(
    model: PreTrainedModel, spec: ModelSpec, build: ModelBuild, shape: Shape
) -> LoraShape | None:
    if spec.lora is None:
        return None
    lora = spec.lora
    layers = adapted_layers(model, lora, build)
    marker_rows = len(build.markers or ()) * (1 if shape.tied else 2)
    # Without dropout, siblings of one width share their input, or have attention's kept output.
    inputs = {
        (name if lora.dropout else name.rpartition(".")[0], width)
        for name, (width, _) in layers.items()
    }
    tables = map(model.get_parameter, further_tables(model) if spec.add_tokens else ())
    return LoraShape(
        parameters=lora.rank * sum(map(sum, layers.values()))
        + marker_rows * shape.width
        + sum(table.numel() for table in tables),
        inputs=sum(width for _, width in inputs),
        has_dropout=bool(lora.dropout),
        trains_embeddings=bool(spec.add_tokens),
        trains_markers=bool(marker_rows),
    )


def check_sizes(text: PretrainedConfig) -> None:
    for name in ("num_hidden_layers", "hidden_size"):
        if _largest(text, name) is None:
            raise BadInputError(
                f"The config of {text.model_type} has no {name}, and mptj trains only models that "
                "are one stack of blocks. Train this one with a script of your own (spec.script)."
            )
    for name in _SHAPE_FIELDS:
        if isinstance(size := _largest(text, name), int) and size < 1:
            raise BadInputError(f"model.config.{name} is {size}, and must be at least 1.")
    heads, groups = (_largest(text, f"num_{kind}_heads") for kind in ("attention", "key_value"))
    if isinstance(heads, int) and isinstance(groups, int) and heads % groups:
        raise BadInputError(
            f"{heads} attention heads can't share {groups} key-value heads evenly. Set "
            "model.config.num_key_value_heads to a divisor."
        )
