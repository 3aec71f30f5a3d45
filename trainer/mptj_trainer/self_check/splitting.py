"""Whether ranks can split a model's rows, and which of its layers then need the whole row.

A tiny random model of the same architecture decides, in FP32 on the CPU, where a fault at a single
position shows. Two threads play two ranks.
"""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel, PreTrainedTokenizerBase

from mptj_api.sizing.shape import Shape
from mptj_api.wire import Record
from mptj_trainer.model.attention import own_attention
from mptj_trainer.model.balance import mixtures
from mptj_trainer.model.decoder import Decoder, Pass
from mptj_trainer.model.definition import Origin
from mptj_trainer.model.source.build import PLAIN_BUILD
from mptj_trainer.model.source.parts import find_blocks
from mptj_trainer.parallel.context import split_rows
from mptj_trainer.ranks.exchanges import EXCHANGES
from mptj_trainer.self_check.tiny import tiny_models

_WIDTH = 2
_CHATS = (11, 21, 7)
"""A chat spans the cut, and the width does not divide the row."""
_TOLERANCE = 1e-4
_CPU = torch.device("cpu")


class RowLayers(Record):
    """How the layers of a model's blocks treat a row's tokens. Layers go by their class's name."""

    splits: bool
    """Whether ranks that split a row get the results of the whole row."""
    whole_row: frozenset[str] = frozenset()
    """The layers that mix tokens without attention."""
    mlps: frozenset[str] = frozenset()
    """The dense MLPs, which treat each token by itself."""

    def applied_to(self, shape: Shape, model: PreTrainedModel) -> Shape:
        blocks = [{type(each).__name__ for each in b.children()} for b in find_blocks(model)]
        return replace(
            shape,
            splits_rows=self.splits,
            whole_row_share=sum(bool(names & self.whole_row) for names in blocks) / len(blocks),
            has_mlps=all(names & self.mlps for names in blocks),
        )


def find_row_layers(origin: Origin, tokenizer: PreTrainedTokenizerBase) -> RowLayers:
    """Examine the job's architecture. If no tiny model of it runs, its rows are not split."""
    if origin.spec.model.preset:
        return RowLayers(splits=True, mlps=frozenset({"LlamaMLP"}))
    with torch.random.fork_rng([]), suppress(Exception):  # The real model has its own errors.
        torch.default_generator.manual_seed(0)
        config = origin.config(tokenizer, PLAIN_BUILD, begun=True)
        for model in tiny_models(config, origin.model_of, origin.spec.data.sequence_length):
            with suppress(Exception), own_attention(model):
                return examine(model)
    return RowLayers(splits=False)


def examine(model: PreTrainedModel) -> RowLayers:
    vocabulary = model.config.get_text_config().vocab_size
    tokens = torch.arange(32, 32 + 2 * sum(_CHATS)).view(2, -1) % vocabulary
    whole_row, mlps = _sort_layers(model, tokens)
    positions = torch.cat([torch.arange(length) for length in _CHATS]).expand_as(tokens)
    passes = [Pass(tokens, tokens, None)]
    if not whole_row:  # Such a layer does not keep chats apart, so they never share a row.
        passes.append(Pass(tokens, tokens, positions))
    splits = False
    with suppress(Exception):  # The model's code could not take a stretch.
        splits = all(_splits_rightly(model, batch, whole_row) for batch in passes)
    return RowLayers(splits=splits, whole_row=whole_row, mlps=mlps)


def _sort_layers(model: PreTrainedModel, tokens: Tensor) -> tuple[frozenset[str], frozenset[str]]:
    """Return the layers that mix tokens without attention, and the dense MLPs."""
    calls: list[tuple[nn.Module, Any, dict[str, Any]]] = []
    layers = [layer for block in find_blocks(model) for layer in block.children()]
    with ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            hook = layer.register_forward_pre_hook(lambda *c: calls.append(c), with_kwargs=True)
            hooks.enter_context(hook)
        model(input_ids=tokens, use_cache=False)
    whole_row, mlps = set(), set()
    for layer, args, kwargs in calls:
        hidden = args[0] if args else kwargs.get("hidden_states")
        if not isinstance(hidden, Tensor) or hidden.shape[:2] != tokens.shape:
            continue
        hidden = hidden.clone().requires_grad_()
        own = (
            ((hidden.clone(), *args[1:]), kwargs)
            if args
            else ((), kwargs | {"hidden_states": hidden})
        )
        lookup = AttentionInterface.get_interface
        with mock.patch.object(AttentionInterface, "get_interface", autospec=True) as attention:
            attention.side_effect = lookup
            output = layer(*own[0], **own[1])
        is_plain = isinstance(output, Tensor) and len(args) == 1 and not kwargs
        if attention.called:
            continue
        if _looks_back(output[0] if isinstance(output, tuple) else output, hidden):
            whole_row.add(type(layer).__name__)
        elif is_plain and any(p.dim() == 2 for p in layer.parameters()) and not mixtures([layer]):
            mlps.add(type(layer).__name__)
    return frozenset(whole_row), frozenset(mlps - whole_row)


def _looks_back(output: Tensor, hidden: Tensor) -> bool:
    """Whether the first token reaches any other. If not, its gradient is exactly zero."""
    if not output.requires_grad or output.shape[:2] != hidden.shape[:2]:
        return False
    later = output[:, 1:]
    (gradient,) = torch.autograd.grad(later, hidden, torch.randn_like(later), allow_unused=True)
    return gradient is not None and bool(gradient[:, 0].any())


def _splits_rightly(model: PreTrainedModel, batch: Pass, whole_row: frozenset[str]) -> bool:
    wanted, ranks = _logits(Decoder(model), batch), _Threads()
    decoders = [Decoder(copy.deepcopy(model)) for _ in range(_WIDTH)]
    for stretch, decoder in enumerate(decoders):
        split_rows(decoder, _WIDTH, _CPU, whole_row)
        decoder.split.take(stretch)
    with mock.patch.object(EXCHANGES, "swap_parts", ranks.swap), ThreadPoolExecutor(_WIDTH) as pool:
        stretches = list(pool.map(partial(ranks.play, batch), range(_WIDTH), decoders))
    found = torch.cat(stretches, 1)[:, : wanted.size(1)]
    return bool((found - wanted).abs().max() <= _TOLERANCE * wanted.abs().max())


def _logits(decoder: Decoder, batch: Pass) -> Tensor:
    with torch.no_grad():
        logits: Tensor = decoder(batch, Decoder.logits)
    return logits


class _Threads:
    """A context group whose ranks are threads."""

    def __init__(self) -> None:
        self._own, self._meeting = threading.local(), threading.Barrier(_WIDTH)
        self._sent: dict[int, Tensor] = {}

    def play(self, batch: Pass, rank: int, decoder: Decoder) -> Tensor:
        self._own.rank = rank
        try:
            logits = _logits(decoder, batch)
            self._meeting.wait()
        except Exception:
            self._meeting.abort()  # The other thread may be waiting.
            raise
        return logits

    def swap(self, parts: Tensor) -> Tensor:
        self._sent[self._own.rank] = parts
        self._meeting.wait()
        received = torch.stack([self._sent[rank][self._own.rank] for rank in range(_WIDTH)])
        self._meeting.wait()
        return received
