"""`starts/`: the settings of each job that has worked on a run. Needs no torch."""

import os
import re
import time
from collections.abc import Iterator
from typing import Any

from mptj_api import secrets
from mptj_api.errors import BadInputError
from mptj_api.protocol.down import Assignment, Roster
from mptj_api.spec import JobSpec
from mptj_api.wire import by_path
from mptj_trainer.output.fence import Fence
from mptj_trainer.output.stored import Stored, read_record, write_record
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.run_folder import FENCE_NUMBER

FOLDER = "starts"
_NAME = re.compile(rf"{FENCE_NUMBER}-.+\.json")
"""A fence's number and a job's UID."""


class JobStart(Stored):
    job: str
    name: str
    namespace: str
    time: float
    spec: dict[str, Any]
    branch_spec: dict[str, Any] | None = None
    """Of a branch: the same, with what it inherits from its source."""

    @property
    def settings(self) -> dict[str, Any]:
        return self.branch_spec or self.spec


def resolved(spec: JobSpec, workers: int) -> dict[str, Any]:
    """Return the parts of a spec that shape a run, with their defaults and no environment."""
    model = spec.model.but(lora=spec.model.lora and spec.model.lora.normalized())
    fields = spec.but(model=model, workers=workers).model_dump(
        mode="json", include={"workers", "recovery", *JobSpec.immutable}, exclude_none=True
    )
    return {name: _without_secrets(part) for name, part in fields.items()}


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_secrets(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return secrets.hide(value, os.environ) if isinstance(value, str) else value


def record(assignment: Assignment, roster: Roster, fence: Fence, inheriting: JobSpec) -> JobStart:
    """Write the job's record, unless an earlier round has and no other job has started since."""
    spec = assignment.job_spec()
    spec = spec.but(training=spec.training.but(global_batch_size=inheriting.training.batch_size))
    start = JobStart(
        job=assignment.uid,
        name=assignment.name,
        namespace=assignment.namespace,
        time=time.time(),
        spec=resolved(spec, roster.size),
    )
    if spec.model.from_checkpoint:
        start = start.but(branch_spec=resolved(inheriting, roster.size))
    folder, name = fence.guarded / FOLDER, f"{fence.mark.number:08d}-{start.job}.json"
    newest = max(filter(_NAME.fullmatch, folder.names()), default="")
    if not newest.endswith(f"-{start.job}.json") or newest == name:
        write_record(start, folder, name)
    return start


def has_started(output: Folder, job: str) -> bool:
    """Whether an earlier round of the job has written its record."""
    return any(name.endswith(f"-{job}.json") for name in (output / FOLDER).names())


def in_force(output: Folder, at: float) -> JobStart | None:
    """The start that a step of that time belongs to. A later one may have trained nothing."""
    return next((start for start in _newest_first(output) if start.time <= at), None)


def kept_best(output: Folder) -> bool | None:
    """`output.keepBest` of the last job that had the field, for a `run.json` that lacks it."""
    values = (start.spec.get("output", {}).get("keepBest") for start in _newest_first(output))
    return next((value for value in values if value is not None), None)


def refuse_changed_copy(output: Folder, newcomer: Assignment) -> None:
    """Raise if the last job here had another name, and trained with other settings."""
    last = next(_newest_first(output), None)
    if last is None or (last.namespace, last.name) == (newcomer.namespace, newcomer.name):
        return
    spec = newcomer.job_spec()
    now, then = {}, {}
    for name, part in (("training", spec.training), ("precision", spec.precision)):
        # Read again, so that a field which the last job's release lacked has its default.
        now[name], then[name] = part.to_dict(), part.model_validate(last.spec[name]).to_dict()
    now, then = by_path(now), by_path(then)
    paths = sorted((now | then).keys() - {"training.globalBatchSize"})  # That is the run's own.
    if changed := [path for path in paths if now.get(path) != then.get(path)]:
        raise BadInputError(
            f"{output.uri} holds the unfinished run of the job {last.namespace}/{last.name}, "
            f"which differs in {', '.join(changed)}. Give this job an output.uri of its own or, to "
            "go on with that run under these settings, that job's name."
        )


def _newest_first(output: Folder) -> Iterator[JobStart]:
    folder = output / FOLDER
    for name in filter(_NAME.fullmatch, reversed(folder.names())):
        if start := read_record(JobStart, folder, name):
            yield start
