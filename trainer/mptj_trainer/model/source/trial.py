"""Which fields of its config a model reads, found by building and running it without weights."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PretrainedConfig, PreTrainedModel

ModelMaker = Callable[[PretrainedConfig], PreTrainedModel]


class Trial(NamedTuple):
    fields_read: set[str]
    is_complete: bool
    """False if the model failed on the way, and so might have read more fields."""


class _ZeroForEachValue(TorchDispatchMode):
    """Answers code that branches on a tensor's value, which a meta tensor lacks."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        return func(*args, **kwargs or {})


def try_model(config: PretrainedConfig, make_model: ModelMaker) -> Trial:
    config, fields_read = copy.deepcopy(config), set[str]()
    config._attn_implementation = "eager"
    look_up: Any = type(config).__getattribute__

    def note(self: PretrainedConfig, name: str) -> Any:
        fields_read.add(name)
        return look_up(self, name)

    with mock.patch.object(type(config), "__getattribute__", note), torch.random.fork_rng([]):
        try:
            model = torch.nn.Module.to(make_model(config), "meta").train()
            model.config._experts_implementation = "batched_mm"  # The others read tensors' values.
            with _ZeroForEachValue():  # type: ignore[no-untyped-call]
                model(input_ids=torch.ones(1, 8, dtype=torch.int64, device="meta"), use_cache=False)
        except Exception:  # Each model has checks, and needs, of its own.
            return Trial(fields_read, is_complete=False)
    return Trial(fields_read, is_complete=True)
