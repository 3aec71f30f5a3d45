"""Whether a model can take FlexAttention, found by running the model without weights."""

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
    if not model._supports_flex_attn:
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

    config, was_training = model.config, model.training
    before, config._attn_implementation = config._attn_implementation, FLEX
    tensors = (*model.named_parameters(), *model.named_buffers())
    empty = {
        name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors
    }
    inputs = {"input_ids": torch.ones(1, 8, dtype=torch.int64, device="meta"), "use_cache": False}
    with (
        mock.patch.dict(AttentionInterface._global_mapping, {FLEX: attend}),
        mock.patch.dict(AttentionMaskInterface._global_mapping, {FLEX: lambda **_: mask}),
        mock.patch.object(masking_utils, "find_packed_sequence_indices", return_value=None),
        torch.random.fork_rng([]),
        torch.no_grad(),
        suppress(Exception),  # A model that fails on the way keeps its own attention.
    ):
        torch.func.functional_call(model.train(), empty, kwargs=inputs)
    config._attn_implementation = before
    model.train(was_training)
    return suits
