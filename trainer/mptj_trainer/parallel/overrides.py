"""Changing what a layer inside a block computes, so that all blocks still share one graph."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

LayerOverride = Callable[..., Any]
"""Takes the layer, its class's own `forward`, and the call's arguments."""


def override_forward(layer: nn.Module, override: LayerOverride) -> None:
    """Give a layer a subclass. With a `forward` of its own, its block would be compiled apart."""
    base: type = type(layer)
    layer.__class__ = _subclass(base, override)


@cache
def _subclass(base: type[nn.Module], override: LayerOverride) -> type[nn.Module]:
    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return override(layer, base.forward, *args, **kwargs)

    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})
