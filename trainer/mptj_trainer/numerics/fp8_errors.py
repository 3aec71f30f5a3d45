"""How far the results of each FP8 layer are from BF16's, and which layers give up FP8 for that.

A few tokens of a step's first pass are checked. A rank checks only outputs whose rows of the weight
are in its own shard: it has no others that were never rounded to FP8.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mptj_trainer.model.fp8.layers import linear_layers
from mptj_trainer.parallel.sharding import ShardedModel, local_tensor

if TYPE_CHECKING:
    from mptj_trainer.model.fp8.linear import Fp8Linear

_TOKENS = 16
_OUTPUTS = 64
MAX_ERROR = 0.15
"""The error at which a layer leaves FP8: five times what rounding alone gives."""
PATIENCE_STEPS = 3
"""The skipped steps in a row after which layers move. Fewer may be the data's doing."""


@dataclass(frozen=True)
class LayerError:
    block: int
    mean: float
    """The relative error: about 0.03 from rounding, and up to 1 where outliers take the range."""
    broke: bool
    """The layer made values that are not finite from finite inputs."""


@dataclass(frozen=True)
class Move:
    layers: list[str]
    why: str


def next_move(
    errors: Mapping[str, LayerError], broken_block: int | None, skipped_in_a_row: int
) -> Move | None:
    """Return the layers that give up FP8 after a step. All ranks have the same figures."""
    if bad := [name for name, error in errors.items() if error.mean > MAX_ERROR]:
        worst = max(errors[name].mean for name in bad)
        return Move(bad, f"in FP8 the results were off by {worst:.0%}")
    in_block = [name for name, error in errors.items() if error.block == broken_block]
    if not in_block or skipped_in_a_row < PATIENCE_STEPS:
        return None
    # A layer spoils all that follow it, so the first may be enough.
    first = [name for name in in_block if errors[name].broke][:1]
    why = f"{skipped_in_a_row} steps in a row were skipped, and values stopped being finite there"
    return Move(first or in_block, why)


class Fp8Errors:
    """Measures the FP8 layers' errors. It must exist before the blocks are compiled."""

    def __init__(self, sharded: ShardedModel, device: torch.device) -> None:
        from mptj_trainer.model.fp8.linear import Fp8Linear

        self._sharded, self._device = sharded, device
        names = {layer: name for name, layer in linear_layers(sharded.model).items()}
        self._layers: list[dict[str, Fp8Linear]] = [
            {names[layer]: layer for layer in block.modules() if isinstance(layer, Fp8Linear)}
            for block in sharded.blocks
        ]
        """Each block's layers that are still in FP8."""
        self._sums: dict[str, Tensor] = {}
        self._measured: dict[str, int] = {}
        """The block of each layer that has a row in `_totals`."""
        self._totals = torch.zeros(0, 3)
        # A block's samples are read before the next block runs, so all can use the same memory.
        samples: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}
        new = partial(torch.zeros, _TOKENS, dtype=torch.bfloat16, device=device)
        for layers in self._layers:
            for place, layer in enumerate(layers.values()):
                if (key := (place, layer.in_features, layer.out_features)) not in samples:
                    samples[key] = new(layer.in_features), new(layer.out_features)
                layer.sample = samples[key]

    def move_to_bf16(self, names: Collection[str]) -> None:
        for layers in self._layers:
            for name in layers.keys() & names:
                layers.pop(name).in_bf16 = True

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Measure one step, on all ranks. The reduction is queued behind the step, with no wait."""
        self._sums = {}
        with ExitStack() as hooks:
            for block, layers in zip(self._sharded.blocks, self._layers, strict=True):
                hooks.enter_context(block.register_forward_pre_hook(partial(self._clear, layers)))
                hooks.enter_context(block.register_forward_hook(partial(self._check, layers)))
            yield
        self._measured = {name: i for i, layers in enumerate(self._layers) for name in layers}
        nothing = torch.zeros(3, device=self._device)
        sums = [self._sums.pop(name, nothing) for name in self._measured]
        self._totals = torch.stack(sums) if sums else torch.zeros(0, 3)
        if sums and dist.get_world_size() > 1:
            dist.all_reduce(self._totals)

    def read(self) -> dict[str, LayerError]:
        """Wait for the device, and return the last measured step's errors in the model's order."""
        rows = zip(self._measured.items(), self._totals.tolist(), strict=True)
        return {
            name: LayerError(block, total / max(count, 1), broken > 0)
            for (name, block), (total, count, broken) in rows
        }

    def _clear(self, layers: "dict[str, Fp8Linear]", *_: Any) -> None:
        """Clear the samples, or a layer with no tokens (an expert) would show another block's."""
        if layers.keys() - self._sums.keys():
            torch._foreach_zero_([kept for layer in layers.values() for kept in layer.sample or ()])

    def _check(self, layers: "dict[str, Fp8Linear]", *_: Any) -> None:
        for name, layer in layers.items():
            if name not in self._sums:
                self._sums[name] = self._compare(name, layer)

    def _compare(self, name: str, layer: "Fp8Linear") -> Tensor:
        """Return the sum of the errors, their count, and the count of results that broke."""
        assert layer.sample is not None
        (inputs, outputs), sharded = layer.sample, self._sharded
        rows = sharded.mesh.own_rows(layer.out_features)
        every = len(rows) // _OUTPUTS | 1

        def own(kind: str) -> Tensor:
            master = local_tensor(sharded.parameters[f"{name}.{kind}"])[::every]
            return master.to(inputs, non_blocking=True)

        weight, got = own("weight"), outputs[:, rows.start : rows.stop : every]
        wanted = F.linear(inputs, weight, None if layer.bias is None else own("bias")).float()
        # Each result is held to its own size, or a few huge ones would hide the ruin of the rest.
        # One whose terms happen to cancel is held to theirs.
        terms = F.linear(inputs.square(), weight.square()).sqrt()
        errors = ((got - wanted).abs() / wanted.abs().maximum(terms)).clamp(max=1)
        sound, finite = (terms > 0) & wanted.isfinite(), got.isfinite()
        counted = sound & finite
        return torch.stack((errors.where(counted, 0), counted, sound & ~finite)).sum((1, 2))
