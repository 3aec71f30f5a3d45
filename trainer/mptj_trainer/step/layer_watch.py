"""Numerics by layer, and the layers that give up FP8."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from heapq import nlargest

import torch

from mptj_api.protocol.figures import (
    MAX_NAMED_LAYERS,
    MAX_WORST_LAYERS,
    LayerFigures,
    as_layer_name,
)
from mptj_api.spec import compute_dtype
from mptj_trainer.model.precision import DTYPES
from mptj_trainer.numerics.block_ranges import BlockRanges, Ranges
from mptj_trainer.numerics.expert_loads import ExpertLoads
from mptj_trainer.numerics.fp8_errors import Fp8Errors, LayerError, Move, next_move
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.parallel.sharding import ShardedModel

_TOLD_LAYERS = 7


class LayerWatch:
    """Measures the layers at some steps. All ranks make the same calls at the same steps."""

    def __init__(
        self, sharded: ShardedModel, state: RunState, *, adaptive: bool, compiled: bool
    ) -> None:
        """`state` is the state that the round starts from. No step may have been taken yet."""
        self.figures: LayerFigures | None = None
        """The figures of the last step that `after_step` was called for."""
        self.model_version = 0
        """Rises with each move after which some blocks must compile again."""
        world, dtype = sharded.mesh.world, DTYPES[compute_dtype(sharded.mode)]
        names = {module: name for name, module in sharded.model.named_modules()}
        self._world, self._limit = world, torch.finfo(dtype).max
        self._blocks = [names[block] for block in sharded.blocks]
        self._fp8 = Fp8Errors(sharded, world.device) if sharded.mode == "fp8" else None
        self._adaptive = adaptive and self._fp8 is not None
        self._ranges = BlockRanges(sharded.blocks, dtype, world.device, with_input=self._adaptive)
        self._loads = (
            ExpertLoads(sharded.decoder, world.device) if sharded.decoder.routers else None
        )
        self._compiled = compiled
        if self._fp8 and adaptive:
            self._fp8.move_to_bf16(state.bf16_layers)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Measure all passes of one step, in place of what was measured before."""
        with (
            self._ranges.measuring(),
            self._fp8.measuring() if self._fp8 else nullcontext(),
            self._loads.measuring() if self._loads else nullcontext(),
        ):
            yield

    def after_step(self, state: RunState, scale: float) -> RunState:
        """Read the measured step, which `state` must count, and move layers out of FP8 if due."""
        ranges, errors = self._ranges.read(), self._fp8.read() if self._fp8 else {}
        skipped = state.numerics.skipped_in_a_row
        if self._adaptive and (move := next_move(errors, ranges.first_broken_block(), skipped)):
            self._make(move, state.step)
            state = state.but(bf16_layers=[*state.bf16_layers, *move.layers])
        moved = state.bf16_layers if self._adaptive else []
        self.figures = self._figures(ranges, errors, moved, scale)
        return state

    def _make(self, move: Move, step: int) -> None:
        assert self._fp8 is not None
        self._fp8.move_to_bf16(move.layers)
        self.model_version += self._compiled
        told, more = ", ".join(move.layers[:_TOLD_LAYERS]), len(move.layers) - _TOLD_LAYERS
        told += f" and {more} more" if more > 0 else ""
        self._world.note(f"Moving {told} to BF16 after step {step}: {move.why}.")

    def _figures(
        self, ranges: Ranges, errors: Mapping[str, LayerError], moved: list[str], scale: float
    ) -> LayerFigures:
        def by_block(values: list[float]) -> list[tuple[str, float]]:
            outputs = zip(self._blocks, values[1:], strict=True)
            return [(name, min(value, self._limit)) for name, value in outputs]

        # What is not finite spreads along the pass, so among equals the earliest in it is told.
        gradients = reversed(by_block(ranges.gradients))
        return LayerFigures(
            activations=_worst(by_block(ranges.activations)),
            gradients=_worst((name, peak / scale) for name, peak in gradients),
            activation_limit=self._limit,
            gradient_limit=self._limit / scale,
            underflow=_worst(by_block(ranges.underflow)),
            fp8_errors=_worst((name, error.mean) for name, error in errors.items()),
            expert_loads=_worst(self._loads.read().items() if self._loads else ()),
            bf16_layers=[as_layer_name(name) for name in moved[-MAX_NAMED_LAYERS:]],
            bf16_layer_count=len(moved),
        )


def _worst(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    worst = nlargest(MAX_WORST_LAYERS, values, key=lambda named: named[1])
    return {as_layer_name(name): value for name, value in worst}
