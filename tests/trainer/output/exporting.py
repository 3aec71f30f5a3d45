"""`mptj export` in this process, and the logits of a run's own model to hold an export to."""

import io
from pathlib import Path

import torch
from rich.console import Console

from mptj_cli import export as command
from tests.trainer import plants

TOKENS = [[1, 50, 260, 97, 98, 99, 32, 7]]


def export(run, to, step="last", claims=None, trust_remote_code=False, **moved):
    """Returns what it printed."""
    console = Console(file=io.StringIO())
    arguments = str(run), str(step), str(to), claims or {}, console
    command.export(*arguments, trust_remote_code=trust_remote_code, **moved)
    return console.file.getvalue()


def files_in(folder):
    found = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


@torch.no_grad()
def logits_of(model):
    return model(input_ids=torch.tensor(TOKENS)).logits.float()


@plants.plant
def record_logits(folder):
    """Of the sharded model, by the step, each time that it is saved."""

    def wrapper(original, checkpointer, state, *rest):
        sharded = checkpointer._sharded
        with sharded.evaluating():
            for group in filter(None, (sharded.decoder, sharded.decoder.head_group)):
                group.unshard()
            logits = logits_of(sharded.model)
        if plants.rank() == 0:
            torch.save(logits, Path(folder, f"logits-{state.step}.pt"))
        return original(checkpointer, state, *rest)

    plants.around("mptj_trainer.output.checkpoints.checkpointer:Checkpointer.save", wrapper)


def recorded_logits(folder, step):
    return torch.load(Path(folder, f"logits-{step}.pt"))
