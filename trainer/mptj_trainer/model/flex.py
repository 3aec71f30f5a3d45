"""Whether a model can take FlexAttention, found by running the model without weights."""

import copy
from contextlib import suppress
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from mptj_api.sizing.shape import FLEX_HEAD_SIZES

FLEX = "flex_attention"


class _Reached(Exception):
    """Ends the forward pass at the first attention."""


def takes_flex(model: PreTrainedModel) -> bool:
    """Whether the model's first attention would get its block mask, and heads that a kernel takes.

    Some models declare support and then change the mask, or add dropout. Neither the model's
    weights nor its device matter, so every rank, and `mptj plan`, finds the same.
    """
    heads = (getattr(module, "head_dim", None) for module in model.modules())
    widest = max((size for size in heads if isinstance(size, int)), default=0)
    if not model._supports_flex_attn or widest > max(FLEX_HEAD_SIZES):
        return False
    one_block = torch.ones(1, 1, 1, dtype=torch.int32), torch.zeros(1, 1, 1, 1, dtype=torch.int32)
    mask, suits = BlockMask.from_kv_blocks(*one_block), False

    def attend(
        _module: nn.Module,
        query: Tensor,
        _key: Tensor,
        value: Tensor,
        attention_mask: object,
        dropout: float = 0,
        **_options: Any,
    ) -> NoReturn:
        nonlocal suits
        fits = query.size(-1) in FLEX_HEAD_SIZES and value.size(-1) in FLEX_HEAD_SIZES
        suits = attention_mask is mask and fits and not dropout
        raise _Reached

    trial = copy.deepcopy(model).to("meta").train()  # A forward pass may leave traces.
    trial.config._attn_implementation = FLEX
    for module in trial.modules():
        if getattr(module, "rope_type", None) == "dynamic":  # It would read the positions' values.
            vars(module)["rope_type"] = "default"
    with (
        mock.patch.dict(AttentionInterface._global_mapping, {FLEX: attend}),
        mock.patch.dict(AttentionMaskInterface._global_mapping, {FLEX: lambda **_: mask}),
        mock.patch.object(masking_utils, "find_packed_sequence_indices", return_value=None),
        torch.random.fork_rng([]),
        suppress(Exception),  # A model that fails on the way keeps its own attention.
    ):
        trial(input_ids=torch.ones(1, 8, dtype=torch.int64, device="meta"), use_cache=False)
    return suits
