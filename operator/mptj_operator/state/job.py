"""A job, as the operator knows it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from mptj_api import names
from mptj_api.spec import AnyJobSpec
from mptj_api.status import JobStatus
from mptj_operator.config import Json


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def name_prefix(job_name: str, job_uid: str) -> str:
    """Short enough for a host name, and unlike that of an earlier job of the same name."""
    return f"{job_name[:46].replace('.', '-').rstrip('-')}-{job_uid[:5]}"


@dataclass(frozen=True, slots=True)
class JobRef:
    key: Key
    uid: str
    version: int
    """The resourceVersion."""
    generation: int
    created: datetime
    deleting: bool

    def pod_name(self, serial: int) -> str:
        return f"{name_prefix(self.key.name, self.uid)}-{serial}"


@dataclass(frozen=True, slots=True)
class Job(JobRef):
    spec: AnyJobSpec
    status: JobStatus
    labels: Mapping[str, str]
    retry: str | None
    """The annotation that asks to run the job again."""


@dataclass(frozen=True, slots=True)
class UnreadableJob(JobRef):
    """A job that the API server took and this release can't parse."""

    problem: str
    status: JobStatus | None


def owner_reference(job: JobRef) -> Json:
    return {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "name": job.key.name,
        "uid": job.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
