"""Telling a worker which of its variables came from Secrets, so that it can hide their values.

The operator may not read Secrets, and so can't name the keys behind an `envFrom`. It has the
kubelet set each such variable a second time, under a name that is plainly a secret's.
"""

from typing import Any

from mptj_api import names
from mptj_api.secrets import COPY_PREFIX
from mptj_operator.config import Json


def with_secret_copies(pod: Json) -> Json:
    containers = _maps(pod["spec"].get("containers"))
    trainer = next((each for each in containers if each.get("name") == names.CONTAINER), {})
    env = [
        variable | {"name": f"{COPY_PREFIX}{variable.get('name')}"}
        for variable in _maps(trainer.get("env"))
        if isinstance(source := variable.get("valueFrom"), dict) and source.get("secretKeyRef")
    ]
    env_from = [
        source | {"prefix": f"{COPY_PREFIX}{index}_"}
        for index, source in enumerate(_maps(trainer.get("envFrom")))
        if source.get("secretRef")
    ]
    copies = {"env": env, "envFrom": env_from}
    extended = trainer | {field: [*trainer[field], *more] for field, more in copies.items() if more}
    if extended == trainer:
        return pod
    containers = [extended if each is trainer else each for each in pod["spec"]["containers"]]
    return pod | {"spec": pod["spec"] | {"containers": containers}}


def _maps(items: Any) -> list[Json]:
    """Return the maps in a list. Other values from a `podTemplate` are left to the API server."""
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
