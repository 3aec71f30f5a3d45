"""Llama shapes that start from new weights, as arguments of transformers' `LlamaConfig`."""

from typing import Any, Literal

Preset = Literal["tiny", "135m", "1b", "8b", "70b"]

BYTE_TOKENIZER = "bytes"
BYTE_VOCABULARY = 272
"""256 bytes and the special tokens, rounded up to the multiple of 16 that FP8 needs."""


def _llama(
    layers: int, width: int, heads: int, kv_heads: int, feed_forward: int, vocabulary: int
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": feed_forward,
        "vocab_size": vocabulary,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }


_TIED = {"tie_word_embeddings": True}
_LONG = {"rope_theta": 500_000.0}

PRESETS: dict[Preset, dict[str, Any]] = {
    "tiny": _llama(4, 128, 4, 4, 344, BYTE_VOCABULARY),
    "135m": _llama(30, 576, 9, 3, 1536, 49_152) | _TIED,
    "1b": _llama(16, 2048, 32, 8, 8192, 128_256) | _TIED | _LONG,
    "8b": _llama(32, 4096, 32, 8, 14_336, 128_256) | _LONG,
    "70b": _llama(80, 8192, 64, 8, 28_672, 128_256) | _LONG,
}


def preset_config(preset: Preset, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return a preset's config with a manifest's overrides."""
    base = PRESETS[preset]
    config = base | overrides
    ungrouped = base["num_key_value_heads"] == base["num_attention_heads"]
    if ungrouped and "num_key_value_heads" not in overrides:
        config["num_key_value_heads"] = config["num_attention_heads"]
    return config
