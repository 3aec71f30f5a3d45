"""Following one job through the API server, across outages and expired watches."""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from http import HTTPStatus
from typing import Any

import yaml
from kubernetes import client, config, watch
from pydantic import ValidationError
from urllib3.exceptions import HTTPError

from mptj_api import names
from mptj_api.errors import BadInputError
from mptj_api.status import JobStatus
from mptj_cli.watch.state import Watched

RETRY_SECONDS = 1
WATCH_SECONDS = 60
"""Each watch is ended this soon, which is how a connection that died in silence is noticed."""
CONNECT_SECONDS = 10
SETTLE_SECONDS = 30
"""An API server that has just started may refuse requests until it has read its roles and CRDs."""

# These parts of the client have no annotations.
_kubeconfig: Any = config.kube_config
_watch: Any = watch


def follow(name: str, namespace: str | None, context: str | None) -> Iterator[Watched]:
    """The job now and after each change, until it finishes or is deleted."""
    api, default_namespace = _connect(context)
    with api:
        for job in _Feed(api, name, namespace or default_namespace).updates():
            yield job
            if job.over:
                return


def _connect(context: str | None) -> tuple[client.ApiClient, str]:
    path = os.environ.get("KUBECONFIG") or "~/.kube/config"
    # Retries are ours, so that an outage shows at once.
    settings = client.Configuration(retries=False)
    try:
        _kubeconfig.load_kube_config(path, context, settings, persist_config=False)
        merged = _kubeconfig.KubeConfigMerger(path).config
        chosen = merged["contexts"].get_with_name(context or merged["current-context"])
    except (config.ConfigException, OSError, TypeError, yaml.YAMLError) as error:
        # A YAML error quotes the line, which may hold a credential.
        cause = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else error
        raise BadInputError(
            f"can't use the kubeconfig {path}: {str(cause).rstrip('.')}. Point KUBECONFIG at your "
            "cluster's file; `kubectl config get-contexts` lists its contexts."
        ) from error
    return client.ApiClient(settings), chosen["context"].safe_get("namespace") or "default"


class _Feed:
    def __init__(self, api: client.ApiClient, name: str, namespace: str) -> None:
        self._list = client.CustomObjectsApi(api).list_namespaced_custom_object
        self._server = api.configuration.host
        self._job = Watched(namespace, name, JobStatus())
        self._uid: str | None = None

    def updates(self) -> Iterator[Watched]:
        unsettled_until = 0.0
        while True:
            try:
                yield from self._list_and_watch()
            except (client.ApiException, HTTPError, OSError) as error:
                code = getattr(error, "status", None) or HTTPStatus.SERVICE_UNAVAILABLE
                if code == HTTPStatus.GONE:
                    continue
                passing = code >= 500 or code == HTTPStatus.TOO_MANY_REQUESTS
                if passing and self._uid:
                    unsettled_until = time.monotonic() + SETTLE_SECONDS
                elif time.monotonic() > unsettled_until:
                    raise BadInputError(self._explain(code, error)) from error
                yield replace(self._job, outage=f"No answer from {self._server}; retrying.")
                time.sleep(RETRY_SECONDS)

    def _list_and_watch(self) -> Iterator[Watched]:
        job = self._job
        path = (names.GROUP, names.VERSION, job.namespace, names.PLURAL)
        selector = f"metadata.name={job.name}"
        listing: Any = self._list(*path, field_selector=selector, _request_timeout=CONNECT_SECONDS)
        found = next(iter(listing["items"]), None)
        if self._uid is None:
            if not found:
                raise BadInputError(
                    f"there is no job {job.name} in the namespace {job.namespace}. "
                    f"`kubectl get {names.SHORT_NAME} --all-namespaces` lists the jobs."
                )
            self._uid = found["metadata"]["uid"]
        if not found or found["metadata"]["uid"] != self._uid:
            yield replace(job, deleted=True)
            return
        yield self._take(found)
        for event in _watch.Watch().stream(
            self._list,
            *path,
            field_selector=selector,
            resource_version=listing["metadata"]["resourceVersion"],
            timeout_seconds=WATCH_SECONDS,
            _request_timeout=(CONNECT_SECONDS, WATCH_SECONDS + CONNECT_SECONDS),
        ):
            if event:
                yield replace(self._take(event["raw_object"]), deleted=event["type"] == "DELETED")

    def _take(self, found: dict[str, Any]) -> Watched:
        try:
            status = JobStatus.model_validate(found.get("status", {}))
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise BadInputError(
                f"can't read status.{field} of {self._job.name}. Upgrade the mptj command."
            ) from error
        self._job = self._job.updated(status, found["spec"].get("workers", 1))
        return self._job

    def _explain(self, code: int, error: Exception) -> str:
        match code:
            case HTTPStatus.UNAUTHORIZED:
                return f"{self._server} does not accept your credentials. Log in again."
            case HTTPStatus.FORBIDDEN:
                return (
                    f"you may not watch jobs in the namespace {self._job.namespace}. Ask for a "
                    f"role there with `list` and `watch` on {names.PLURAL}.{names.GROUP}."
                )
            case HTTPStatus.NOT_FOUND:
                return (
                    f"{self._server} does not know {names.KIND}. Install the mptj chart there, "
                    "or choose another context."
                )
            case HTTPStatus.BAD_REQUEST:
                return f"{self._job.name!r} is not a job's name. Give the name alone."
        return (
            f"no answer from {self._server}: {getattr(error, 'reason', None) or error}. "
            "Check that `kubectl get --raw /readyz` works with the same context."
        )
