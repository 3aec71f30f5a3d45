"""What the step needs of an objective."""

from typing import NamedTuple, Protocol

from torch import Tensor

from mptj_trainer.data import Batch
from mptj_trainer.model.decoder import Decoder, Pass


class PassLoss(NamedTuple):
    scaled: Tensor
    """The summed loss times the factor, to differentiate."""
    by_row: Tensor
    """Each row's summed loss over this rank's stretch of it, detached."""


class Objective(Protocol):
    """A step's loss is the sum over all ranks' passes, divided by the sum of their counts."""

    def count(self, batch: Batch) -> int:
        """Return what these rows add to the step's divisor. A reader thread calls this."""

    def loss(self, decoder: Decoder, batch: Pass, factor: float) -> PassLoss:
        """Return a pass's loss. This runs inside the decoder's call, and never waits for a GPU."""

    def losses(self, decoder: Decoder, batch: Pass, factor: float) -> tuple[Tensor, Tensor]:
        """Return the summed cross-entropy times `factor`, and each position's, to be checked."""
