"""Rotary settings: whether they depend on a row's length, and their keys in transformers 4."""

import copy
from typing import Any

from transformers import PretrainedConfig

from mptj_api.wire import by_path

_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_OLD_NAMES = (
    "global_rope_theta",
    "local_rope_theta",
    "partial_rotary_factor",
    "rope_local_base_freq",
    "rope_theta",
    "rotary_emb_base",
    "rotary_pct",
    "swa_rope_theta",
)
"""The names that configs of version 4 had for those two. A config shows which of them it takes."""
_MARK = 0.75
"""A value that any of the keys may have, to see where it ends up."""


def rescales_with_length(config: PretrainedConfig, length: int) -> bool:
    """Whether a pass of this length gets other rotary frequencies than a short one does."""
    text = config.get_text_config()
    parameters = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]

    def steady_up_to(rope: dict[str, Any]) -> int:
        if (kind := rope.get("rope_type") or "") == "longrope":
            return int(rope["original_max_position_embeddings"])
        return int(text.max_position_embeddings) if "dynamic" in kind else length

    return any(length > steady_up_to(rope) for rope in by_layer_type or [parameters])


def old_rope_keys(config: PretrainedConfig) -> dict[str, Any]:
    """Return the keys that version 5 folds into `rope_parameters`.

    Empty if the model has no rotary positions, or if the old keys can't describe them.
    """
    if not (parameters := getattr(config, "rope_parameters", None)):
        return {}
    main = parameters.get("full_attention") or parameters
    scaling = {name: value for name, value in main.items() if name not in _BESIDE_SCALING}
    # Kubernetes stores 4.0 as 4, which version 4 objects to where it wants a float.
    whole = (name for name, value in scaling.items() if type(value) is int)
    scaling |= {name: float(scaling[name]) for name in whole if "factor" in name or "beta" in name}
    is_scaled = scaling.get("rope_type", "default") != "default" or len(scaling) > 1
    keys: dict[str, Any] = {"rope_scaling": scaling if is_scaled else None}
    values, unmarked = by_path(parameters), by_path(_read_back(config, {}))
    for name in _OLD_NAMES:
        marked = by_path(_read_back(config, {name: _MARK})).items()
        paths = (path for path, value in marked if value == _MARK != unmarked.get(path))
        if (path := next(paths, "")) in values:
            keys[name] = values[path]
    return keys if _read_back(config, keys) == parameters else {}


def _read_back(config: PretrainedConfig, keys: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = config.to_dict() | {"rope_parameters": None} | copy.deepcopy(keys)
    try:
        return dict(type(config)(**fields).rope_parameters)
    except Exception:  # Each config has checks, and errors, of its own.
        return {}
