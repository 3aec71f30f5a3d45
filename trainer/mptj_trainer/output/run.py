"""Which run an output folder holds, and whether it is finished."""

from typing import Any

from mptj_api import uris
from mptj_api.errors import BadInputError
from mptj_api.protocol import Progress, Saved, Setup
from mptj_api.spec import JobSpec
from mptj_trainer.data import PinnedData, check_pinned, pin_data
from mptj_trainer.output.sinks import history
from mptj_trainer.output.stored import Stored, read_record
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.model_sources import pin_revision

RUN_FILE = "run.json"
DONE_FILE = "done.json"
CHECKPOINTS = "checkpoints"
MODEL = "model"
CACHE = "cache"


class Run(Stored):
    """What was pinned when the run first started."""

    job: str
    fingerprint: dict[str, Any]
    """The fields that decide which weights see which samples."""
    data: PinnedData
    model_revision: str | None = None
    tokenizer_revision: str | None = None


class Done(Stored):
    """Written last of all: the model is exported."""

    setup: Setup
    progress: Progress
    checkpoint: Saved


def fingerprint(spec: JobSpec) -> dict[str, Any]:
    """Fields at their defaults are left out, so a release that adds one keeps the fingerprint."""
    wanted: dict[str, Any] = {
        "model": {"uri", "preset", "config", "tokenizer"},
        "data": type(spec.data).model_fields.keys() - {"cache_uri"},
        "training": {"seed", "global_batch_size"},
    }
    parts = spec.model_dump(mode="json", include=wanted, exclude_defaults=True)
    fields = {f"{part}.{name}": parts[part][name] for part in parts for name in parts[part]}
    for name in fields.keys() & {"data.train", "data.eval"}:
        fields[name] = [uris.redact(source["uri"]) for source in fields[name]]
    return fields


def cache_folder(spec: JobSpec) -> Folder:
    own = spec.data.cache_uri
    return Folder.at(own) if own else Folder.at(spec.output.uri) / CACHE


def identify(output: Folder, spec: JobSpec, job: str) -> Run:
    """The folder's run if it is this spec's, or a new one if there is nothing to lose."""
    run = read_record(Run, output, RUN_FILE)
    if run is None and _holds_results(output):
        raise BadInputError(
            f"{output.uri} holds a model, checkpoints or a history, but no {RUN_FILE} to say "
            "whose. Use an empty output folder."
        )
    mine = fingerprint(spec)
    if run is None or (run.job != job and not _holds_results(output)):
        return Run(
            job=job,
            fingerprint=mine,
            data=pin_data(spec.data),
            model_revision=pin_revision(spec.model.uri),
            tokenizer_revision=pin_revision(spec.model.tokenizer),
        )
    theirs = run.fingerprint
    if changed := [name for name in sorted(mine | theirs) if mine.get(name) != theirs.get(name)]:
        differences = "; ".join(
            f"{name} was {theirs.get(name, 'the default')!s:.120}" for name in changed
        )
        raise BadInputError(
            f"{output.uri} holds another run ({differences}). Use another output folder, or change "
            "the manifest back to resume that run."
        )
    check_pinned(run.data)
    return run


def read_done(output: Folder) -> Done | None:
    return read_record(Done, output, DONE_FILE)


def _holds_results(output: Folder) -> bool:
    logged = output.exists(history.FILE) and output.size(history.FILE) > 0
    return logged or any((output / name).names() for name in (CHECKPOINTS, MODEL))
