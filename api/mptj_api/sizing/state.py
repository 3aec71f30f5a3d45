"""The bytes of state that training keeps for a model's parameters."""

import math
from dataclasses import dataclass
from typing import Self

from mptj_api.sizing.shape import Shape
from mptj_api.spec import Mode, compute_dtype

FP32 = 4
BYTES = {"bf16": 2, "fp16": 2, "fp32": FP32}
_ADAMW_MOMENTS = 2


@dataclass(frozen=True)
class StateBytes:
    """The state of one shard of a model, wherever that is held."""

    masters: int
    """The FP32 weights of the trained parameters."""
    gradients: int
    optimizer: int
    frozen: int

    @classmethod
    def of(cls, shape: Shape, mode: Mode, shards: int) -> Self:
        padding = max(shape.layers * shape.stacked_in_block(shards) - shape.stacked, 0)
        trained, frozen = shape.trained + padding, 0
        if shape.lora:
            trained, frozen = shape.trained, shape.frozen + padding
        masters = FP32 * math.ceil(trained / shards)
        return cls(
            masters=masters,
            gradients=masters,
            optimizer=_ADAMW_MOMENTS * masters,
            frozen=BYTES[compute_dtype(mode)] * math.ceil(frozen / shards),
        )

    @property
    def saved(self) -> int:
        """The bytes that a checkpoint or a snapshot holds."""
        return self.masters + self.optimizer

    @property
    def total(self) -> int:
        return self.saved + self.gradients + self.frozen


NO_STATE = StateBytes(masters=0, gradients=0, optimizer=0, frozen=0)
