"""Deciding which run a job has: the one in its output folder, a new run, or a new branch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mptj_api import uris
from mptj_api.errors import BadInputError
from mptj_api.spec import JobSpec
from mptj_api.spec.surprises import refuse_mistakes
from mptj_trainer.data import PinnedData, check_pinned, pin_data
from mptj_trainer.data.files.pinning import unpinned_files
from mptj_trainer.data.files.signatures import Signer
from mptj_trainer.data.findings import first_few
from mptj_trainer.data.sampling.trained_files import (
    TrainedFile,
    refuse_trained_evaluation,
    trained_files,
)
from mptj_trainer.model.definition import Origin
from mptj_trainer.output.run import (
    BATCH,
    VERSION,
    Run,
    SourceOrder,
    cache_folder,
    field_names,
    fields_of,
    fingerprint,
    holds_results,
    with_inherited,
)
from mptj_trainer.output.sinks import history_files
from mptj_trainer.output.stored import read_record
from mptj_trainer.stores import refusals
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.model_sources import pin_revision
from mptj_trainer.stores.run_folder import ADAPTER, CHECKPOINTS, MODEL, RUN_FILE

_TEMPLATE = "data.chatTemplate"


class AnotherRunError(BadInputError):
    """The output folder holds a run with another fingerprint."""


def identify(
    output: Folder,
    spec: JobSpec,
    job: str,
    tick: Callable[[], None] = lambda: None,
    *,
    in_recovery: bool = False,
) -> Run:
    """The folder's run if it is this spec's, or a new one if there is nothing to lose."""
    run = begun_run(output, spec, job)
    if not (run and run.is_of_earlier_release):
        refuse_mistakes(spec)
    if run:
        signer = Signer(run.data.signed, tick, in_recovery=in_recovery)
        return run.but(data=check_pinned(run.data, signer))
    if spec.model.from_checkpoint:
        _check_mounted(branch := _branch(spec))
        return branch.but(job=job, data=pin_new_data(spec, tick))
    return Run(
        job=job,
        fingerprint=fingerprint(spec),
        data=pin_new_data(spec, tick),
        model_revision=pin_revision(spec.model.uri),
        tokenizer_revision=pin_revision(spec.model.tokenizer),
    )


def begun_run(output: Folder, spec: JobSpec, job: str | None) -> Run | None:
    """Return the run that a job would go on with, or None if the job would begin a new one."""
    if (run := read_record(Run, output, RUN_FILE)) is None:
        if _holds_anything(output):
            raise BadInputError(
                f"{output.uri} holds a model, checkpoints or a history, but no {RUN_FILE} to say "
                "whose. Use an empty output folder."
            )
        return None
    differences = _differences(run, spec)
    # A branch that has begun must not go back to its source, which may have gone on, or be gone.
    branched = run.inherited and not differences and (output / CHECKPOINTS).names()
    if run.job != job and not (branched or holds_results(output)):
        return None
    if differences:
        raise AnotherRunError(
            f"{output.uri} holds another run ({'; '.join(differences)}). Use another output "
            "folder, or change the manifest back to resume that run."
        )
    return run


def pin_new_data(spec: JobSpec, tick: Callable[[], None] = lambda: None) -> PinnedData:
    """Pin a new run's files. Refuse a branch that would evaluate on what its source trained."""
    pinned = pin_data(spec.data, cache_folder(spec), tick)
    if spec.model.from_checkpoint:
        source = _source_of(spec)
        theirs = fields_of(source)
        mine = {_TEMPLATE: theirs.get(_TEMPLATE)} | fingerprint(spec)
        refuse_trained_evaluation(pinned, mine, _all_trained(source), source.data, theirs, tick)
    return pinned


def new_files_problem(run: Run, spec: JobSpec) -> str | None:
    """Return the cause and the cure, if the spec now reaches data that the run will never read."""
    if not (files := unpinned_files(spec.data, run.data)):
        return None
    return (
        f"The data has {len(files):,} file{'s' * (len(files) > 1)} that this run did not pin, and "
        f"never trains on: {first_few([uris.redact(file) for file in files])}. To train on new "
        "files, use another output folder, or branch from this run with model.fromCheckpoint."
    )


def replaces_untrained_run(output: Folder, run: Run) -> bool:
    """Whether the folder holds another job's run, which never got beyond step 0."""
    earlier = read_record(Run, output, RUN_FILE)
    return earlier is not None and earlier.job != run.job and not holds_results(output)


def as_branched(spec: JobSpec) -> JobSpec:
    """For a look at a branch before it begins: with its source's model, at the source's commits."""
    run = _branch(spec).but(keep_best=spec.output.keep_best)
    spec = with_inherited(spec, run)

    def pinned(uri: str | None, commit: str | None) -> str | None:
        return f"{uri.partition('@')[0].rstrip('/')}@{commit}" if uri and commit else uri

    model = spec.model.but(
        uri=pinned(spec.model.uri, run.model_revision),
        tokenizer=pinned(spec.model.tokenizer, run.tokenizer_revision),
    )
    return spec.but(model=model)


def new_origin(spec: JobSpec, scratch: Path) -> Origin:
    """Return the origin that a new run would have. A branch's `spec` is from `as_branched`."""
    if not spec.model.from_checkpoint:
        return Origin(spec, scratch)
    source = _source_of(spec)
    theirs = (source.inherited or source.fingerprint).get("model.config", {})
    same = {name: value for name, value in theirs.items() if spec.model.config.get(name) == value}
    return Origin(spec, scratch, tokenizer_rules=source.tokenizer_rules, accepted=field_names(same))


def _differences(run: Run, spec: JobSpec) -> list[str]:
    """Say what the run had, where the spec differs. A spec may spell out what was chosen."""
    mine, theirs = fingerprint(spec), _comparable(run)
    theirs = {name: value for name, value in run.choices.items() if name in mine} | theirs
    return [
        f"{name} was {theirs.get(name, 'the default')!s:.120}"
        for name in sorted(mine | theirs)
        if mine.get(name) != theirs.get(name)
    ]


def _comparable(run: Run) -> dict[str, Any]:
    """Return a run's fingerprint as it is made today. 0.1.0 kept an explicit `optimizer: true`."""
    if not (branch := run.fingerprint.get("model.fromCheckpoint")):
        return run.fingerprint
    chosen = {name: value for name, value in branch.items() if (name, value) != ("optimizer", True)}
    return run.fingerprint | {"model.fromCheckpoint": chosen}


def _holds_anything(output: Folder) -> bool:
    logged = output.exists(history_files.FILE) and output.size(history_files.FILE) > 0
    return logged or any((output / name).names() for name in (CHECKPOINTS, MODEL, ADAPTER))


def _source_of(spec: JobSpec) -> Run:
    """Return the record of the run that a branch begins from."""
    assert spec.model.from_checkpoint is not None
    uri = spec.model.from_checkpoint.uri
    with refusals.reading(uri):
        source = read_record(Run, Folder.at(uri), RUN_FILE)
    if source is None or Folder.at(uri).uri == Folder.at(spec.output.uri).uri:
        raise BadInputError(
            f"{uri} holds no other run. model.fromCheckpoint.uri is the output.uri of the run to "
            "branch from, and `step` chooses its checkpoint. For a saved model, use model.uri."
        )
    return source


def _branch(spec: JobSpec) -> Run:
    """The source's record, with the branch's fingerprint and what it inherits."""
    assert spec.model.from_checkpoint is not None
    uri, mine = spec.model.from_checkpoint.uri, fingerprint(spec)
    source = _source_of(spec)
    theirs = fields_of(source)
    for name in ("model.tokenizer", "model.addTokens", "model.lora"):
        if name in mine and mine[name] != theirs.get(name):
            raise BadInputError(
                f"A branch has its source's {name}, so leave that out. To change it, make a model "
                f"with `mptj export {uri} --to DIR`, and name that as model.uri."
            )
    inherited = {name: value for name, value in theirs.items() if name.startswith("model.")}
    inherited["model.config"] = theirs.get("model.config", {}) | spec.model.config
    inherited[_TEMPLATE] = spec.data.chat_template or theirs.get(_TEMPLATE)
    order = SourceOrder(
        batch_size=(source.fingerprint | source.choices).get(BATCH, 0),
        weights=source.fingerprint.get("data.train.weight", [1]),
    )
    return source.but(
        version=VERSION,
        fingerprint=mine,
        inherited=inherited,
        chosen=None,
        best_of_source=None,
        source_order=order,
        trained_before=_all_trained(source),
        inherited_rules=source.tokenizer_rules,
    )


def _all_trained(run: Run) -> list[TrainedFile]:
    files = [*(run.trained_before or ()), *trained_files(run.data, fields_of(run))]
    return list({(file.uri, file.signature, file.split): file for file in files}.values())


def _check_mounted(branch: Run) -> None:
    """The operator mounts only the claims that the branch's own spec names."""
    for name in ("model.uri", "model.tokenizer"):
        claim = uris.split_claim(uri := (branch.inherited or {}).get(name, ""))
        if claim and not Path(mounted := uris.mount_path(claim[0])).is_dir():
            raise BadInputError(
                f"The source's {name} is {uri}, which a branch reads too. Mount that claim at "
                f"{mounted} with spec.podTemplate or, for `mptj run`, link its folder there."
            )
