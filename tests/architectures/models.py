"""Saving a tiny model of an architecture, from transformers' default config."""

import copy
import re

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PretrainedConfig,
)

from mptj_trainer import data
from mptj_trainer.model.source.empty import build_empty
from mptj_trainer.self_check.tiny import VOCABULARY, tiny_models

_EXPERTS = {"num_experts_per_tok": 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 512, "indexer_compress_ratio": 4}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [22, 22, 20]}
_AS_MANY_HEADS = {"num_attention_heads": 128}  # So that the towers narrow as the text model does.
COMPLETIONS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note": {"vision_config": _AS_MANY_HEADS, "audio_config": _AS_MANY_HEADS},
    "gemma3n_text": {"num_hidden_layers": 6, "num_kv_shared_layers": 1},  # Deeper, it is chaotic.
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlm": {"causal": True},
    "zamba": {"num_hidden_layers": 10},
    "xmod": {"default_language": "en_XX"},
}
"""What published models set, where the default config alone gives no model, or a simpler one."""

_BLOCKS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
_BYTES = {"vocab_size": VOCABULARY}
_BLT_LOCAL = _BLOCKS | _BYTES | {"hidden_size_global": 64}
_DRAFTER = _BLOCKS | _BYTES | {"num_key_value_heads": 1}
_DRAFTER |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
SMALL = {
    "blt": _BYTES
    | {"encoder_hash_byte_group_vocab": 64, "patcher_config": _BLOCKS | _BYTES}
    | {"encoder_config": _BLT_LOCAL, "decoder_config": _BLT_LOCAL}
    | {"global_config": _BLOCKS | {"hidden_size": 64}},
    "gemma4_assistant": {"text_config": _DRAFTER},
    "gemma4_unified_assistant": {"text_config": _DRAFTER},
}
"""Whole configs, where the default one can't be narrowed by the names of its sizes."""


def save_tiny(model_type, folder):
    """Save a tiny model with the byte tokenizer. Return whether transformers runs it on text.

    Where transformers can't build the model, only the config is saved. An error of the host, or
    of our way of building, is raised.
    """
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **(COMPLETIONS | SMALL).get(model_type, {}))
    _make_plain_decoder(config)
    data.load_tokenizer(None, trust_remote_code=False, chat_template=None).save_pretrained(folder)
    try:
        _empty(copy.deepcopy(config))
    except Exception as error:
        if is_from_the_host(error) or repr(error) != repr(_transformers_own_error(config)):
            raise
        config.save_pretrained(folder)
        return False
    if model_type in SMALL:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    else:
        model = next(filter(_runs_on_text, tiny_models(config, _empty)))
    model.save_pretrained(folder)
    if type(model.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:  # It is a part of the whole.
        AutoConfig.for_model(model_type, text_config=model.config).save_pretrained(folder)
    return _runs_on_text(model)


def is_from_the_host(error):
    """Whether an error, or one that led to it, is a failed allocation or system call."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno is not None)
        or bool(re.search("can't allocate memory|bad_alloc", str(error)))
        or is_from_the_host(error.__cause__ or error.__context__)
    )


def _transformers_own_error(config):
    """Return what transformers raises when it builds the model with none of our code, or None."""
    try:
        with torch.device("meta"):
            AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    except Exception as error:
        return error
    return None


@torch.no_grad()
def _runs_on_text(model):
    try:
        model(input_ids=torch.arange(3, 20)[None], use_cache=False).logits.sum()
    except Exception as error:
        if is_from_the_host(error):
            raise
        return False
    return True


def _empty(config):
    return build_empty(lambda: AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def _make_plain_decoder(config):
    """Leave out dropout, and make a decoder of what can also be an encoder."""
    for name, value in vars(config).items():
        if isinstance(value, PretrainedConfig):
            _make_plain_decoder(value)
        elif isinstance(value, float) and re.search("drop|jitter|noise", name):
            setattr(config, name, 0.0)
        elif name == "is_decoder":
            config.is_decoder = True
