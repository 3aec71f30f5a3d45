"""Which layers give up FP8 after a step. Pure: all ranks have the same figures, and so agree."""

from collections.abc import Mapping
from dataclasses import dataclass

from mptj_trainer.numerics.fp8_errors import LayerError

MAX_ERROR = 0.15
"""The error at which a layer leaves FP8: five times what rounding alone gives."""
PATIENCE_STEPS = 3
"""The skipped steps in a row after which layers move. Fewer may be the data's doing."""


@dataclass(frozen=True)
class Move:
    layers: list[str]
    why: str


def next_move(
    errors: Mapping[str, LayerError], broken_block: int | None, skipped_in_a_row: int
) -> Move | None:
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
