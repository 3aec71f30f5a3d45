"""What the step and the checkpoints need of an optimizer."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from mptj_trainer.stores.tensor_files import Slice


class Optimizer(Protocol):
    def state(self) -> dict[str, Slice]:
        """Return this rank's rows of all state, by the names that checkpoints give the tensors.

        The slices share the state's memory, and exist before any step, so a load fills them.
        """

    def set_updates_so_far(self, count: int) -> None:
        """Set how many updates have gone into the state."""

    def update(
        self, gradients: Mapping[str, Tensor], *, rate: float, divisor: Tensor, skip: Tensor
    ) -> None:
        """Apply the shards' gradients, divided by `divisor`, unless `skip` is true.

        The host must not read either tensor, as that would wait for the device. A parameter
        without a gradient stays as it is.
        """
