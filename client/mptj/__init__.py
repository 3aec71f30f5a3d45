"""What a user's own script tells mptj, and asks of it. Outside a job these do nothing."""

from typing import SupportsFloat, SupportsInt

from mptj import _link

__all__ = ["report", "saved", "should_stop"]


def report(
    step: SupportsInt,
    *,
    loss: SupportsFloat | None = None,
    tokens: SupportsInt | None = None,
    loss_scale: SupportsFloat | None = None,
    total_steps: SupportsInt | None = None,
) -> None:
    """Say that a step is finished, counted from 1. Call it on rank 0, or on all ranks.

    `tokens` are those of this one step, over all ranks. A figure that is left out keeps its last
    value. From the first call on, a long silence is taken for a hang; a repeated step breaks it.
    """
    if _link.connection:
        _link.send(
            kind="report",
            step=int(step),
            loss=None if loss is None else float(loss),
            tokens=None if tokens is None else int(tokens),
            loss_scale=None if loss_scale is None else float(loss_scale),
            total_steps=None if total_steps is None else int(total_steps),
        )


def should_stop() -> bool:
    """Whether to save and exit now. Call it on all ranks, equally often, as after each step.

    All ranks get the same answer to the same call, and none waits for another. A script that has
    called this gets no SIGTERM.
    """
    return _link.ask(kind="should_stop") if _link.connection else False


def saved(step: SupportsInt) -> None:
    """Say that this step's checkpoint is whole, so that a restart would go on from it."""
    if _link.connection:
        _link.send(kind="saved", step=int(step))
