"""Context parallelism: ranks split each row's tokens, and around attention split its heads instead.

The model gets a stretch of the tokens, but the positions of the whole row. From those it makes its
own masks and rotary tables for the whole row, and only the tables are then cut. This is the method
of DeepSpeed-Ulysses.
"""

import sys
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface

from mptj_api.sizing.layout import HeadShare
from mptj_trainer.model.decoder import Decoder
from mptj_trainer.model.row_split import RowSplit
from mptj_trainer.model.source.parts import find_blocks
from mptj_trainer.parallel.overrides import override_forward
from mptj_trainer.ranks.exchanges import swap_parts


def split_rows(
    decoder: Decoder, width: int, device: torch.device, whole_row_layers: Collection[str]
) -> None:
    """Change a model, whose attention is chosen, so that `width` ranks split each of its rows.

    Layers of the classes named in `whole_row_layers` mix tokens without attention. Every rank runs
    them on the whole row.
    """
    model, split, blocks = decoder.model, decoder.split, find_blocks(decoder.model)
    split.start(width, device)
    layers = [layer for block in blocks for layer in block.children()]
    attention = model.config.get_text_config()._attn_implementation
    model.config._attn_implementation = _register(attention, width, layers)
    in_blocks = {module for block in blocks for module in block.modules()}
    for name, module in model.named_modules():
        makes_a_weight = "parametrizations" in name.split(".")
        if not (module in in_blocks or any(module.children()) or makes_a_weight):
            module.register_forward_hook(partial(_cut_tables, split))
    for block in blocks:
        block.register_forward_pre_hook(partial(_cut_positions, split), with_kwargs=True)
    for layer in layers:
        if type(layer).__name__ in whole_row_layers:
            vars(layer)["row_split"] = split
            override_forward(layer, _on_whole_row)


def _register(inner: str, width: int, layers: Iterable[nn.Module]) -> str:
    """Give transformers the split form of an attention, and return its name."""
    files = (vars(sys.modules[type(layer).__module__]) for layer in layers)
    eager = next(filter(None, (file.get("eager_attention_forward") for file in files)), None)
    attend: Any = AttentionInterface._global_mapping.get(inner, eager)
    make_mask: Any = AttentionMaskInterface._global_mapping.get(inner)
    AttentionInterface.register(name := f"{inner}_split_{width}", partial(_attend, attend, width))
    if make_mask:
        AttentionMaskInterface.register(name, partial(_whole_mask, make_mask, width))
    return name


def _whole_mask(
    make_mask: Callable[..., Any], width: int, *, q_length: int, kv_length: int, **options: Any
) -> Any:
    return make_mask(q_length=q_length * width, kv_length=kv_length * width, **options)


class _SomeHeads:
    """Stands in for an attention module, whose own figures are those of all heads."""

    def __init__(self, module: nn.Module, queries_per_key: int, sinks: Tensor | None) -> None:
        self._module, self.num_key_value_groups, self.sinks = module, queries_per_key, sinks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _attend(
    inner: Callable[..., Any],
    width: int,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Trade all heads of a stretch for some heads of the whole row, attend, and trade back."""
    heads, share = query.size(1), HeadShare.of(query.size(1), key.size(1), width)
    counts = share.queries, share.keys, share.keys
    copies = 1, share.key_copies, share.key_copies
    parts = list(map(partial(_by_rank, width), (query, key, value), counts, copies))
    tokens = swap_parts(torch.cat(parts, -1)).flatten(0, 1)
    query, key, value = (
        torch.unflatten(part, -1, (count, -1)).permute(1, 2, 0, 3)
        for part, count in zip(tokens.split([p.size(-1) for p in parts], -1), counts, strict=True)
    )
    del parts
    if (sinks := options.get("s_aux")) is not None:  # Dealt like heads, from the first rank's copy.
        padded = F.pad(sinks, (0, width * share.queries - heads))
        sinks = options["s_aux"] = swap_parts(padded.view(width, -1))[0]
    stand_in = _SomeHeads(module, share.queries // share.keys, sinks)
    output = inner(stand_in, query, key, value, attention_mask, **options)[0]
    by_stretch = torch.unflatten(output, 1, (width, -1)).movedim(1, 0)
    return swap_parts(by_stretch).movedim(0, 2).flatten(2, 3)[:, :, :heads].contiguous(), None


def _by_rank(width: int, heads: Tensor, count: int, copies: int) -> Tensor:
    """Turn rows by heads by tokens by values into ranks by tokens by rows by heads' values."""
    if copies > 1:
        heads = heads.repeat_interleave(copies, 1)
    if missing := width * count - heads.size(1):
        heads = F.pad(heads, (0, 0, 0, 0, 0, missing))
    return torch.unflatten(heads, 1, (width, count)).permute(1, 3, 0, 2, 4).flatten(3)


def _cut_tables(split: RowSplit, _module: nn.Module, _inputs: Any, output: Any) -> Any:
    """Cut what a module made for each position of the whole row, such as rotary tables."""

    def cut(table: Tensor) -> Tensor:
        return split.own(table, -2) if table.shape[-2:-1] == (split.length,) else table

    return tree_map_only(Tensor, cut, output) if split.width > 1 else None


def _cut_positions(
    split: RowSplit, _block: nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    if (positions := kwargs.get("position_ids")) is not None:
        kwargs = kwargs | {"position_ids": split.own(positions, -1)}
    return args, kwargs


def _on_whole_row(layer: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    split: RowSplit = layer.row_split
    if args:
        output = forward(layer, split.whole(args[0]), *args[1:], **kwargs)
    else:
        output = forward(layer, **kwargs | {"hidden_states": split.whole(kwargs["hidden_states"])})
    return (split.own(output[0]), *output[1:]) if isinstance(output, tuple) else split.own(output)
