"""From `spec.model` to a tokenizer and a transformers model that has no weights yet."""

import difflib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    LlamaConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from mptj_api.errors import BadInputError
from mptj_api.sizing.shape import Shape
from mptj_api.spec import JobSpec
from mptj_api.spec.presets import BYTE_TOKENIZER, preset_config
from mptj_trainer.data import load_tokenizer
from mptj_trainer.stores.model_sources import ModelSource

PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen3")
"""Those whose masks are known to be no more than causal, packed and windowed."""

_VOCABULARY_MULTIPLE = 64
_SHAPE_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
    "vocab_size",
)
_UNLISTED_FIELDS = {"rope_theta", "rope_scaling", "attn_implementation"}


@dataclass(frozen=True)
class Origin:
    """Where a job's model and tokenizer come from."""

    spec: JobSpec
    scratch: Path
    model_revision: str | None = None
    tokenizer_revision: str | None = None

    @property
    def source(self) -> ModelSource | None:
        """None for a preset."""
        return (
            ModelSource(self.spec.model.uri, self.model_revision) if self.spec.model.uri else None
        )

    @cached_property
    def _folder(self) -> Path | None:
        return self.source.small_files(self.scratch) if self.source else None

    def tokenizer(self) -> PreTrainedTokenizerBase:
        named, folder = self.spec.model.tokenizer, None
        if named is None:
            folder = self._folder
        elif named != BYTE_TOKENIZER:
            folder = ModelSource(named, self.tokenizer_revision).small_files(self.scratch)
        return load_tokenizer(
            folder,
            trust_remote_code=self.spec.model.trust_remote_code,
            chat_template=self.spec.data.chat_template,
        )

    def empty_model(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
        """The model with its parameters on the meta device, and real buffers."""
        trusted, folder = self.spec.model.trust_remote_code, self._folder
        with _blamed_on(self.spec.model.uri or "model.config"):
            config = self._read_config(folder) if folder else self._preset_config(tokenizer)
            _check(config, self.spec)
            if _caps_scores(config):  # Some releases of transformers take SDPA, and drop the cap.
                config._attn_implementation = config._attn_implementation or "eager"
            with _parameters_on_meta():
                model: PreTrainedModel = AutoModelForCausalLM.from_config(
                    config, dtype=torch.float32, trust_remote_code=trusted
                )
        return model

    def generation_config(self) -> GenerationConfig | None:
        """A pretrained model's own settings for generating, to pass on with the trained one."""
        found = self._folder and (self._folder / "generation_config.json").exists()
        return GenerationConfig.from_pretrained(str(self._folder)) if found else None

    def _read_config(self, folder: Path) -> PretrainedConfig:
        trusted, overrides = self.spec.model.trust_remote_code, self.spec.model.config
        config: PretrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        _refuse_unknown(overrides, config)
        if overrides:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted, **overrides)
        return config

    def _preset_config(self, tokenizer: PreTrainedTokenizerBase) -> PretrainedConfig:
        model = self.spec.model
        assert model.preset is not None
        _refuse_unknown(model.config, LlamaConfig())
        settings: dict[str, Any] = {
            "max_position_embeddings": self.spec.data.sequence_length,
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
        }
        if model.tokenizer not in (None, BYTE_TOKENIZER):
            multiples = math.ceil(len(tokenizer) / _VOCABULARY_MULTIPLE)
            settings["vocab_size"] = multiples * _VOCABULARY_MULTIPLE
        settings = preset_config(model.preset, settings | model.config)
        if settings.pop("model_type") != "llama":
            raise BadInputError("A preset is a Llama. For another model_type, use model.uri.")
        return LlamaConfig(**settings)


def _largest(config: PretrainedConfig, name: str) -> Any:
    """A size that may differ from layer to layer. None if no layer has it."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    found = (getattr(layer, name, None) for layer in layers)
    sizes = (size for each in found for size in (each if isinstance(each, list) else [each]))
    return max((size for size in sizes if size is not None), default=None)


def _caps_scores(config: PretrainedConfig) -> bool:
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def shape_of(model: PreTrainedModel) -> Shape:
    config = model.config.get_text_config()
    names = (*_SHAPE_FIELDS, "sliding_window", "attention_dropout")
    sizes = {name: _largest(config, name) for name in names}
    head = model.get_output_embeddings()
    tied = head is not None and head.weight is model.get_input_embeddings().weight
    parameters = sum(parameter.numel() for parameter in model.parameters())
    shape = Shape.of(sizes | {"tie_word_embeddings": tied}, parameters)
    norms = sum(
        name.endswith("weight") and parameter.shape == (shape.width,)
        for name, parameter in model.named_parameters()
    )
    has_sdpa = config._attn_implementation != "eager"
    # Where SDPA serves, FlexAttention is only faster, and not worth a risk on other models' masks.
    beyond_sdpa = _caps_scores(config) or not model._supports_sdpa
    wants_flex = config.model_type in PLAIN_DECODERS if has_sdpa else beyond_sdpa
    return replace(
        shape,
        norms=max(norms // shape.layers, shape.norms),
        has_sdpa=has_sdpa,
        has_flex=shape.has_flex and model._supports_flex_attn and wants_flex,
    )


@contextmanager
def _blamed_on(origin: str) -> Iterator[None]:
    """The files are local by now, so whatever transformers objects to is in them or in the spec."""
    try:
        yield
    except (BadInputError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise BadInputError(
                f"{origin} needs Python code of its own. If you trust it, pin its revision and set "
                "model.trustRemoteCode."
            ) from error
        raise BadInputError(
            f"{origin} does not describe a causal language model that transformers can build: "
            f"{str(error)[:400]}"
        ) from error


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")` this leaves buffers real: no file holds rotary frequencies."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:  # A second name for the same parameter ties it.
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    handle = register_module_parameter_registration_hook(to_meta)
    try:
        yield
    finally:
        handle.remove()


def _refuse_unknown(overrides: dict[str, Any], config: PretrainedConfig) -> None:
    known = {*config.to_dict(), *config.attribute_map, *_UNLISTED_FIELDS}
    for name in sorted(overrides.keys() - known):
        near = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {near[0]}?" if near else "Remove it."
        raise BadInputError(f"model.config.{name} is not in {type(config).__name__}. {hint}")


def _check(config: PretrainedConfig, spec: JobSpec) -> None:
    if getattr(config, "quantization_config", None):
        raise BadInputError(f"{spec.model.uri} is quantized. Train from its unquantized weights.")
    text = config.get_text_config()
    for name in _SHAPE_FIELDS:
        if isinstance(size := _largest(text, name), int) and size < 1:
            raise BadInputError(f"model.config.{name} is {size}, and must be at least 1.")
    heads, groups = (_largest(text, f"num_{kind}_heads") for kind in ("attention", "key_value"))
    if isinstance(heads, int) and isinstance(groups, int) and heads % groups:
        raise BadInputError(
            f"{heads} attention heads can't share {groups} key-value heads evenly. Set "
            "model.config.num_key_value_heads to a divisor."
        )
    limit, length = getattr(text, "max_position_embeddings", None), spec.data.sequence_length
    if limit and 0 < limit < length:
        raise BadInputError(
            f"data.sequenceLength is {length}, and the model has {limit} positions. Shorten it or, "
            "with rotary positions, raise model.config.max_position_embeddings."
        )
