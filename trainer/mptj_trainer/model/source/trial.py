"""Whether a model reads some fields of its config, found by running it without weights."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PretrainedConfig, PreTrainedModel

from mptj_api.errors import BadInputError


class _ZeroForEachValue(TorchDispatchMode):
    """Answers code that branches on a tensor's value, which a meta tensor lacks."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class Trial:
    make_model: Callable[[PretrainedConfig], PreTrainedModel]
    warn: Callable[[str], None]

    def require_reading(
        self, config: PretrainedConfig, fields: list[str], declared: set[str]
    ) -> None:
        """Refuse any of these undeclared `fields` that the model does not read.

        A model that fails on the way might have read a field later. A field then gets a warning,
        unless it looks like a misspelling of a `declared` one.
        """
        kind, config, fields_read = type(config), copy.deepcopy(config), set[str]()
        look_up: Any = kind.__getattribute__

        def note(owner: PretrainedConfig, name: str) -> Any:
            fields_read.add(name)
            return look_up(owner, name)

        with mock.patch.object(kind, "__getattribute__", note), torch.random.fork_rng([]):
            is_complete = self._run(config)
        for name in (name for name in fields if name not in fields_read):
            finding = f"model.config.{name} is not in {kind.__name__}"
            if near := get_close_matches(name, declared, n=1, cutoff=0.6 if is_complete else 0.9):
                raise BadInputError(f"{finding}. Did you mean {near[0]}?")
            if is_complete:
                raise BadInputError(f"{finding}. Remove it.")
            self.warn(f"{finding}, and may have no effect. Check its spelling in the model's code.")

    def _run(self, config: PretrainedConfig) -> bool:
        """Build the model and run a forward pass. Return whether both got to their end."""
        config._attn_implementation = "eager"
        try:
            model = torch.nn.Module.to(self.make_model(config), "meta").train()
            model.config._experts_implementation = "batched_mm"  # The others read tensors' values.
            with _ZeroForEachValue():  # type: ignore[no-untyped-call]
                model(input_ids=torch.ones(1, 8, dtype=torch.int64, device="meta"), use_cache=False)
        except Exception:  # Each model has checks, and needs, of its own.
            return False
        return True
