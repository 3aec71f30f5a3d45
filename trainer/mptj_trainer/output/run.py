"""The records of a run in its output folder: what it pinned, and that it is finished."""

import re
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_snake

from mptj_api import uris
from mptj_api.protocol.figures import Progress, Saved, Setup
from mptj_api.spec import JobSpec
from mptj_api.wire import Record
from mptj_trainer.data import PinnedData
from mptj_trainer.data.files.signatures import Signed
from mptj_trainer.data.sampling.trained_files import TrainedFile
from mptj_trainer.model.definition import Origin
from mptj_trainer.output.sinks import history_files
from mptj_trainer.output.stored import Stored, read_record, write_record
from mptj_trainer.ranks.world import World
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.run_folder import ADAPTER, CACHE, CHECKPOINTS, DONE_FILE, MODEL, RUN_FILE

BATCH = "training.globalBatchSize"
VERSION = 3
_AFTER_STEP_0 = re.compile(r"step-0*[1-9]")


class SourceOrder(Record):
    """How the source of a branch drew its rows."""

    batch_size: int
    weights: list[float]


class PinnedBase(Record):
    """The weights that LoRA freezes, which no checkpoint holds."""

    signature: str
    signed: dict[str, Signed]
    """The files by their URIs, so that a later round reads only those that may have changed."""


class Run(Stored):
    """What was pinned when the run first started."""

    version: int = VERSION
    """A release that knows only earlier data rules must refuse a run with later rules."""
    job: str
    fingerprint: dict[str, Any]
    """The fields that decide which weights see which samples."""
    data: PinnedData
    model_revision: str | None = None
    tokenizer_revision: str | None = None
    inherited: dict[str, Any] | None = None
    """A branch's copy of its source's fields that define the model, as in `fingerprint`."""
    keep_best: bool | None = None
    """`output.keepBest` of the last job that set it."""
    chosen: dict[str, Any] | None = None
    """What mptj chose for the run in place of the manifest's values, by the fields' paths."""
    inherited_rules: int | None = None
    """A branch's source's `tokenizer_rules`, as its model knows the tokens that those gave."""
    model_files: dict[str, str] | None = None
    """Hashes of the config and tokenizer files that are not on the Hub."""
    base: PinnedBase | None = None
    """With LoRA. Runs of earlier releases lack it."""
    source_order: SourceOrder | None = None
    """Of a branch. Branches of earlier releases lack it, and begin with their seed's first rows."""
    best_of_source: int | None = None
    """Of a branch with `step: best`: the step that was the source's best at the first start."""
    trained_before: list[TrainedFile] | None = None
    """Of a branch: the training files of its source, of that run's source, and so on."""

    @property
    def is_of_earlier_release(self) -> bool:
        """Whether a release before 0.3.0 began the run."""
        return self.version < 3

    @property
    def choices(self) -> dict[str, Any]:
        """`chosen`, with the default batch of earlier releases, which no fingerprint holds."""
        by_default = self.is_of_earlier_release and BATCH not in self.fingerprint
        return ({BATCH: 32} if by_default else {}) | (self.chosen or {})

    @property
    def tokenizer_rules(self) -> int:
        """The version of the data rules by which the tokenizer is loaded."""
        return self.inherited_rules or self.data.rules_version

    def origin(self, spec: JobSpec, scratch: Path) -> Origin:
        """Return where the run's model and tokenizer come from, and how they are read."""
        config = (self.inherited or {}).get("model.config", {})
        own = self.fingerprint.get("model.config", {})
        return Origin(
            spec,
            scratch,
            self.model_revision,
            self.tokenizer_revision,
            tokenizer_rules=self.tokenizer_rules,
            accepted=field_names(config) - field_names(own),
        )


class Done(Stored):
    """The record of a finished run, which is written after the export."""

    setup: Setup
    progress: Progress
    checkpoint: Saved
    settings: dict[str, Any] | None = None
    """How it was trained, by the fields' paths."""


def fingerprint(spec: JobSpec) -> dict[str, Any]:
    """Return the fields that define a run, less defaults, so that a new field changes no run."""
    wanted: dict[str, Any] = {
        "model": {"uri", "preset", "config", "tokenizer", "add_tokens", "lora", "from_checkpoint"},
        "data": type(spec.data).model_fields.keys() - {"cache_uri", "max_dropped_ratio"},
        "training": {"seed", "global_batch_size"},
    }
    parts = spec.model_dump(mode="json", include=wanted, exclude_defaults=True)
    fields = {f"{part}.{name}": parts[part][name] for part in parts for name in parts[part]}
    for name in fields.keys() & {"data.train", "data.eval"}:
        fields[name] = [uris.redact(source["uri"]) for source in fields[name]]
    if spec.model.lora:
        fields["model.lora"] = spec.model.lora.normalized().to_dict()
    if any(weights := [source.weight for source in spec.data.train]):
        fields["data.train.weight"] = weights
    return fields


def field_names(config: dict[str, Any]) -> frozenset[str]:
    """Return the names that `model.config` sets, of the model or of a part of it."""
    return frozenset(config).union(*(part for part in config.values() if isinstance(part, dict)))


def spec_of(run: Run, output: Folder) -> JobSpec:
    """A spec that gives the run's model and tokenizer. Other fields need not be the run's."""
    parts: dict[str, Any] = {"model": {}, "data": {"train": [{"uri": output.uri}]}}
    for path, value in fields_of(run).items():
        part, _, name = path.partition(".")
        if part == "model" or name in ("sequenceLength", "chatTemplate"):
            parts[part][name] = value
    parts["model"].pop("fromCheckpoint", None)
    rest = {"training": {"steps": 1, "learningRate": 1}, "output": {"uri": output.uri}}
    return JobSpec.model_validate(parts | rest)


def with_inherited(spec: JobSpec, run: Run) -> JobSpec:
    """Return a spec with the run's choices and `keepBest`, and a branch's source's model."""
    spec = spec.but(output=spec.output.but(keep_best=run.keep_best))
    for path, value in run.choices.items():
        part, _, name = path.partition(".")
        spec = spec.but(**{part: getattr(spec, part).but(**{to_snake(name): value})})
    if not run.inherited:
        return spec
    own, whole = spec.model, spec_of(run, Folder.at(spec.output.uri))
    if (source := own.from_checkpoint) and run.best_of_source is not None:
        source = source.but(step=run.best_of_source)
    return spec.but(
        model=whole.model.but(from_checkpoint=source, trust_remote_code=own.trust_remote_code),
        data=spec.data.but(chat_template=whole.data.chat_template),
    )


def pin_choices(run: Run, choices: dict[str, Any], output: Folder, world: World) -> Run:
    """Store further choices in the run's record, and return that record. All ranks call this."""
    return rewrite(run.but(chosen=(run.chosen or {}) | choices), output, world)


def rewrite(run: Run, output: Folder, world: World) -> Run:
    """Store a run's record anew, and return it. All ranks call this."""
    if world.is_lead:
        write_record(run, output, RUN_FILE)
    world.meet()
    return run


def cache_folder(spec: JobSpec) -> Folder:
    own = spec.data.cache_uri
    return Folder.at(own) if own else Folder.at(spec.output.uri) / CACHE


def fields_of(run: Run) -> dict[str, Any]:
    """Return a run's fingerprint with what the run inherits."""
    return run.fingerprint | (run.inherited or {})


def read_done(output: Folder) -> Done | None:
    return read_record(Done, output, DONE_FILE)


def holds_results(output: Folder) -> bool:
    """Return whether a run got beyond step 0. Until then, a mended job may reuse its folder."""
    saved = any(map(_AFTER_STEP_0.match, (output / CHECKPOINTS).names()))
    exported = any((output / name).names() for name in (MODEL, ADAPTER))
    return saved or exported or not history_files.holds_only_step_0(output)
