"""Building a model that has no weights yet, and asking it what transformers would do."""

import copy
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.eye, torch.rand, torch.randn}
_LARGE_BYTES = 256 * 2**20
"""In transformers' default configs, a buffer has at most 8 MiB, and a layer's experts up to 48 GiB.
A causal mask for 8,192 positions has 64 MiB."""


def build_empty(make: Callable[[], PreTrainedModel]) -> PreTrainedModel:
    """Return the model that `make` builds, with parameters on the meta device and real buffers.

    A large tensor is taken for a parameter, and gets no memory even for a moment. If the model
    needs the values of such a tensor, `make` is called again, and all tensors get memory. A weight
    made with `torch.Tensor(rows, columns)` also gets memory for a moment, so it must fit the host.
    """
    mode = _LargeTensorsOnMeta()
    try:
        with mode, parameters_on_meta():
            model = make()
    except Exception as first:
        if not mode.applied:
            raise
        try:
            with parameters_on_meta():
                model = make()
        except RuntimeError as second:  # A lack of memory must not hide the model's own error.
            raise (first if "allocate memory" in str(second) else second) from None
    else:
        if not (mode.mixed_with_real or mode.is_held_outside_parameters(model)):
            return model
        with parameters_on_meta():
            model = make()
    if mode.is_held_outside_parameters(model):
        raise ValueError(f"the model's code caches a tensor of over {_LARGE_BYTES // 2**20} MiB.")
    return model


class _LargeTensorsOnMeta(TorchFunctionMode):
    """Makes large tensors on the meta device, and follows what is computed from them."""

    def __init__(self) -> None:
        super().__init__()
        self.applied = False
        self.mixed_with_real = False
        """A real tensor was computed from a meta one. Torch may leave it wrong, with no error."""
        self.storages: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and "out" not in kwargs:
            on_meta = func(*args, **kwargs | {"device": "meta"})
            if on_meta.layout == torch.strided and on_meta.nbytes > _LARGE_BYTES:
                self.applied = True
                self.storages.add(on_meta.untyped_storage())
                return on_meta
        result = func(*args, **kwargs)
        if self.applied:
            for each in _tensors(args[0] if func is torch.Tensor.__setitem__ else result):
                if each.is_meta:  # Also one that was only made on a large tensor's device.
                    self.storages.add(each.untyped_storage())
                elif any(given.is_meta for given in _tensors([*args, *kwargs.values()])):
                    self.mixed_with_real = True
        return result

    def is_held_outside_parameters(self, model: nn.Module) -> bool:
        """Whether a buffer, an attribute or any other object holds a tensor that lacks values."""
        if not self.applied:
            return False
        parameters = {each.untyped_storage() for each in model.parameters()}
        attributes = [value for module in model.modules() for value in vars(module).values()]
        parameters -= {each.untyped_storage() for each in _tensors([*model.buffers(), *attributes])}
        if set(self.storages) - parameters:
            gc.collect()  # Only garbage may hold it.
        return bool(set(self.storages) - parameters)


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) and value.layout == torch.strided else []


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Move each parameter to the meta device when a module registers it.

    Unlike `torch.device("meta")` this leaves buffers real: no file holds rotary frequencies.
    """

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if not parameter.is_meta:  # A meta parameter is kept, so that a second name ties it.
            parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        # Or transformers draws its values, which takes a millisecond even where there are none.
        vars(parameter)["_is_hf_initialized"] = True
        return parameter

    with register_module_parameter_registration_hook(to_meta):
        yield


def kept_in_fp32(model: PreTrainedModel, dtype: torch.dtype) -> frozenset[str]:
    """The tensors that transformers leaves in FP32 when it loads this model in a smaller dtype.

    A model lists some, and makes others so in its constructor.
    """
    if dtype == torch.float32:
        return frozenset()
    twin = build_empty(lambda: type(model)._from_config(copy.deepcopy(model.config), dtype=dtype))
    listed = [pattern.replace("*", ".*") for pattern in twin._get_dtype_plan(dtype)]
    return frozenset(
        name
        for name, tensor in (*twin.named_parameters(), *twin.named_buffers())
        if tensor.dtype == torch.float32
        or (tensor.is_floating_point() and any(re.search(pattern, name) for pattern in listed))
    )
