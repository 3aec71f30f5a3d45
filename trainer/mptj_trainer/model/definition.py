"""From `spec.model` to a tokenizer and a transformers model that has no weights yet."""

import copy
import inspect
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    GenerationConfig,
    LlamaConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import CONFIG_NAME

from mptj_api.errors import BadInputError
from mptj_api.spec import JobSpec, compute_dtype
from mptj_api.spec.presets import BYTE_TOKENIZER, preset_config
from mptj_trainer.data import RULES_VERSION, load_tokenizer
from mptj_trainer.model.precision import DTYPES
from mptj_trainer.model.shape import caps_scores, check_sizes
from mptj_trainer.model.source.build import PLAIN_BUILD, ModelBuild
from mptj_trainer.model.source.empty import build_empty
from mptj_trainer.model.source.overrides import checked, overridden
from mptj_trainer.model.source.trial import Trial
from mptj_trainer.model.source.vocabulary import follow_vocabulary
from mptj_trainer.stores.model_sources import ModelSource

_VOCABULARY_MULTIPLE = 64
_GROWTH_MULTIPLE = 8
"""Tensor cores need rows of logits that are aligned to 16 bytes."""


@dataclass(frozen=True)
class Origin:
    """Where a job's model and tokenizer come from."""

    spec: JobSpec
    scratch: Path
    model_revision: str | None = None
    tokenizer_revision: str | None = None
    has_worked: bool = False
    """The job has read its sources in an earlier round."""
    tokenizer_rules: int = RULES_VERSION
    """The version of the data rules that the model was first trained with."""
    accepted: frozenset[str] = frozenset()
    """The fields of `model.config` that a branch inherits, which are not tried again."""

    @property
    def source(self) -> ModelSource | None:
        """The model's source, or None for a preset."""
        uri = self.spec.model.uri
        return ModelSource(uri, self.model_revision, self.has_worked) if uri else None

    @property
    def tokenizer_source(self) -> ModelSource | None:
        """The tokenizer's source, or None for `bytes`."""
        named = self.spec.model.tokenizer
        if named is None:
            return self.source
        if named == BYTE_TOKENIZER:
            return None
        return ModelSource(named, self.tokenizer_revision, self.has_worked)

    @cached_property
    def folder(self) -> Path | None:
        return self.source.model_files(self.scratch) if self.source else None

    @cached_property
    def tokenizer_folder(self) -> Path | None:
        if not (source := self.tokenizer_source):
            return None
        folder = self.folder if source == self.source else source.small_files(self.scratch)
        if folder and self.tokenizer_rules >= 3:
            source.add_named_templates(folder)
        return folder

    def for_spec(self, spec: JobSpec) -> "Origin":
        """Return a copy for other settings of the same model, which fetches no file again."""
        changed = copy.copy(self)
        object.__setattr__(changed, "spec", spec)
        return changed

    def tokenizer(self) -> PreTrainedTokenizerBase:
        folder = self.tokenizer_folder
        try:
            return load_tokenizer(
                folder,
                trust_remote_code=self.spec.model.trust_remote_code,
                chat_template=self.spec.data.chat_template,
                add_tokens=self.spec.model.add_tokens or (),
                as_built=self.tokenizer_rules < 3,
                model_folder=lambda: self.folder,
            )
        except BadInputError as error:  # It names the copy.
            uri = self.spec.model.tokenizer or self.spec.model.uri
            raise BadInputError(str(error).replace(str(folder), str(uri))) from error

    def config(
        self, tokenizer: PreTrainedTokenizerBase, build: ModelBuild, *, begun: bool
    ) -> PretrainedConfig:
        """Return the whole model's config, of which only the language model may be trained.

        A run that has `begun` goes on even with an override that nothing reads.
        """
        trial = None if begun else Trial(self.model_of, self.accepted)
        with _blamed_on(self.spec.model.uri or "model.config"):
            if self.spec.model.preset:
                config = self._preset_config(tokenizer, build, trial)
            elif build.rules == 1:
                config = self.saved_config(**self.spec.model.config)
            else:
                untied = {"tie_word_embeddings": False} if build.own_head else {}
                config = overridden(self.saved_config(), untied | self._overrides(), trial)
            if not (build.rules == 1 or self.overrides("vocab_size")):
                _make_room(config.get_text_config(), tokenizer)
            if build.rules >= 3 and self.source:
                follow_vocabulary(config, self.saved_config().get_text_config().vocab_size)
            _check(config, self.spec)
        return config

    def empty_model(
        self,
        tokenizer: PreTrainedTokenizerBase,
        build: ModelBuild = PLAIN_BUILD,
        *,
        begun: bool = False,
    ) -> PreTrainedModel:
        """Return the model with its parameters on the meta device, and real buffers."""
        return self.model_of(self.config(tokenizer, build, begun=begun))

    def model_of(self, config: PretrainedConfig) -> PreTrainedModel:
        if caps_scores(config):  # Some releases of transformers take SDPA, and drop the cap.
            config._attn_implementation = config._attn_implementation or "eager"
        if getattr(text := config.get_text_config(), "output_router_logits", False):
            text.output_router_logits = False  # For transformers' balancing loss; we have our own.
        with _blamed_on(self.spec.model.uri or "model.config"):
            return build_empty(
                lambda: _auto_class(config).from_config(
                    config, dtype=torch.float32, trust_remote_code=self.spec.model.trust_remote_code
                )
            )

    def generation_config(self) -> GenerationConfig | None:
        """Return a pretrained model's own settings for generating, for the export to keep."""
        found = self.folder and (self.folder / "generation_config.json").exists()
        return GenerationConfig.from_pretrained(str(self.folder)) if found else None

    def saved_config(self, **set_afterwards: Any) -> PretrainedConfig:
        config: PretrainedConfig = AutoConfig.from_pretrained(
            str(self.folder), trust_remote_code=self.spec.model.trust_remote_code, **set_afterwards
        )
        return config

    def saved_fields(self) -> dict[str, Any]:
        """Return the config as its file has it, or nothing for a preset."""
        return dict(json.loads((self.folder / CONFIG_NAME).read_bytes())) if self.folder else {}

    def overrides(self, name: str) -> bool:
        """Whether `model.config` sets this field, of the model or of a part of it."""
        fields = self.spec.model.config
        return any(isinstance(part, dict) and name in part for part in (fields, *fields.values()))

    def _overrides(self) -> dict[str, Any]:
        fields = dict(self.spec.model.config)
        dtype = DTYPES[compute_dtype(self.spec.precision.mode)]
        for name in ("dtype", "torch_dtype"):
            if name in fields and f"torch.{fields.pop(name)}" != str(dtype):
                raise BadInputError(f"model.config.{name} has no effect. Set precision.mode.")
        return fields

    def _preset_config(
        self, tokenizer: PreTrainedTokenizerBase, build: ModelBuild, trial: Trial | None
    ) -> PretrainedConfig:
        model = self.spec.model
        settings: dict[str, Any] = {
            "max_position_embeddings": self.spec.data.sequence_length,
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
        }
        if model.tokenizer not in (None, BYTE_TOKENIZER):
            multiples = math.ceil(len(tokenizer) / _VOCABULARY_MULTIPLE)
            settings["vocab_size"] = multiples * _VOCABULARY_MULTIPLE

        def make(overrides: dict[str, Any]) -> PretrainedConfig:
            assert model.preset is not None
            fields = preset_config(model.preset, settings | copy.deepcopy(overrides))
            if fields.pop("model_type") != "llama":
                raise BadInputError("A preset is a Llama. For another model_type, use model.uri.")
            return LlamaConfig(**fields)

        if build.rules == 1:
            return make(model.config)
        return checked(LlamaConfig(), self._overrides(), make, trial)


def _auto_class(config: PretrainedConfig) -> Any:
    """Return the class that builds a causal model, or else a wrapper that runs on text alone."""
    kind, own_code = type(config), getattr(config, "auto_map", None) or {}
    is_causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own_code
    if is_causal or kind not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return AutoModelForCausalLM
    if any(
        getattr(part, "is_encoder_decoder", False) for part in (config, config.get_text_config())
    ):
        raise ValueError("it is an encoder and a decoder.")
    wrapper: Any = MODEL_FOR_MULTIMODAL_LM_MAPPING[kind]
    inputs = inspect.signature(wrapper.forward).parameters
    needed = {
        name
        for name, each in inputs.items()
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    }
    if "input_ids" not in inputs or needed - {"self", "input_ids"}:
        raise ValueError("it does not run on text alone.")
    return AutoModelForMultimodalLM


def _make_room(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Give the embedding a row for each of the tokenizer's tokens."""
    if (needed := max(tokenizer.get_vocab().values()) + 1) > config.vocab_size:
        config.vocab_size = math.ceil(needed / _GROWTH_MULTIPLE) * _GROWTH_MULTIPLE


@contextmanager
def _blamed_on(origin: str) -> Iterator[None]:
    """Turn transformers' errors into bad input: the files are local, so no retry can help."""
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


def _check(config: PretrainedConfig, spec: JobSpec) -> None:
    if getattr(config, "quantization_config", None):
        raise BadInputError(f"{spec.model.uri} is quantized. Train from its unquantized weights.")
    text = config.get_text_config()
    check_sizes(text)
    limit, length = getattr(text, "max_position_embeddings", None), spec.data.sequence_length
    if limit and 0 < limit < length:
        raise BadInputError(
            f"data.sequenceLength is {length}, and the model has {limit} positions. Shorten it or, "
            "with rotary positions, raise model.config.max_position_embeddings."
        )
