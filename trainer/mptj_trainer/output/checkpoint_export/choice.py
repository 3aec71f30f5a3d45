"""Which of a run's checkpoints `N`, `best` or `last` stands for."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from mptj_api.errors import BadInputError
from mptj_trainer.output.checkpoints import checkpoint
from mptj_trainer.output.checkpoints.checkpoint import Manifests
from mptj_trainer.output.sinks import history_files
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.run_folder import CHECKPOINTS, DONE_FILE, MODEL

WantedStep = int | Literal["best", "last"]


@dataclass(frozen=True)
class Chosen:
    step: int
    copies: Manifests
    """Several rounds may have saved the step."""
    other_steps: list[int]
    eval_loss: float | None = None
    warning: str | None = None


def choose(output: Folder, wanted: WantedStep) -> Chosen:
    # A live run may commit one checkpoint and prune the last just as they are looked through.
    found = checkpoint.manifests(output / CHECKPOINTS) or checkpoint.manifests(output / CHECKPOINTS)
    if not found:
        raise _none_at_all(output)
    step_of = {name: checkpoint.place_of(name)[1] for name in found}
    steps = sorted(set(step_of.values()))
    loss = warning = None
    if wanted == "best":
        step, loss, warning = best_saved(output, found, otherwise="Use --step last, or")
    else:
        step = next(iter(step_of.values())) if wanted == "last" else wanted
    if step not in steps:
        raise BadInputError(
            f"{output.uri} has no checkpoint of step {step}. Steps that have one: {listed(steps)}."
        )
    copies = {name: manifest for name, manifest in found.items() if step_of[name] == step}
    return Chosen(step, copies, [each for each in steps if each != step], loss, warning)


def listed(steps: Iterable[int]) -> str:
    return ", ".join(map(str, steps))


def _none_at_all(output: Folder) -> BadInputError:
    if output.exists(DONE_FILE):
        return BadInputError(
            f"The run in {output.uri} has finished, and its checkpoints are gone. Use the model "
            f"that it exported, {output.uri}/{MODEL}."
        )
    return BadInputError(
        f"The run in {output.uri} has no checkpoint. Its snapshots are in its workers' memory, out "
        "of this command's reach. If it is live, wait for its first checkpoint, or have it save "
        "one now: suspend the job, or stop `mptj run` with Ctrl-C."
    )


def best_saved(
    output: Folder, found: Manifests, *, otherwise: str
) -> tuple[int, float, str | None]:
    """Return the saved step with the lowest evaluation loss, that loss, and any warning.

    Of equal losses, the earliest counts. `otherwise` begins the cure, if no step is the best.
    """
    steps = sorted({checkpoint.place_of(name)[1] for name in found})
    losses, other_steps = _eval_losses(output, found), f"{otherwise} one of {listed(steps)}."
    if not losses:
        raise BadInputError(
            f"The run in {output.uri} has no eval_loss in its history, so no step is best. That "
            f"takes data.eval or data.evalFraction, and training.evalEverySteps. {other_steps}"
        )
    ranked = sorted(losses, key=lambda step: (losses[step], step))
    top, best = ranked[0], next((step for step in ranked if step in steps), None)
    cure = "Set output.keepBest to have the best step saved and kept."
    if best is None:
        raise BadInputError(
            f"No evaluated step of {output.uri} has a checkpoint: the best was step {top}. "
            f"{other_steps} {cure}"
        )
    warning = None
    if losses[top] < losses[best]:
        warning = f"Step {top} was better, with an eval_loss of {losses[top]:.4f}, but " + (
            f"its checkpoint was pruned or never saved. {cure}" if top else "is before training."
        )
    return best, losses[best], warning


def _eval_losses(output: Folder, found: Manifests) -> dict[int, float]:
    """A checkpoint that was written from memory brings lines that storage may lack."""
    carried = [manifest.history or "" for manifest in reversed(found.values()) if manifest]
    losses = {}
    for line in (*"".join(carried).encode().splitlines(), *_evaluated_lines(output)):
        with suppress(KeyError, TypeError, ValueError):  # Torn by a crash, or a loss of null.
            fields = json.loads(line)
            if math.isfinite(fields["eval_loss"]):
                losses[int(fields["step"])] = fields["eval_loss"]
    return losses


def _evaluated_lines(output: Folder) -> Iterator[bytes]:
    """The parts first: a round that joins them to the file meanwhile then hides no line."""
    for name in (*history_files.part_names(output), history_files.FILE):
        with suppress(FileNotFoundError):
            yield from (line for line in output.read(name).splitlines() if b'"eval_loss"' in line)
