"""Names that the API server takes, and that are unlikely to lead to a model or a pool.

Only `mptj validate` refuses them, so a job that is stored, or a run that has begun, goes on.
"""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mptj_api.names import CPU_POOL
from mptj_api.sizing.hardware import NamedPool, matching
from mptj_api.spec import AnyJobSpec
from mptj_api.spec.base import DNS_LABEL
from mptj_api.spec.presets import BYTE_TOKENIZER

_HUB_NAME = re.compile(r"(?P<owner>\w[-.\w]*)(/\w[-.\w]*)?(@.+)?")


class Slip(NamedTuple):
    message: str
    is_error: bool
    """False where the job's image or the cluster's chart may give the name a meaning."""


def slips(spec: AnyJobSpec, known: Sequence[NamedPool]) -> list[Slip]:
    return [*_bare_hub_names(spec), *_impossible_pools(spec, known)]


def _bare_hub_names(spec: AnyJobSpec) -> Iterator[Slip]:
    """Yield each relative path that reads as a Hub name, and is not here."""
    if not (model := spec.model):
        return
    tokenizer = None if model.tokenizer == BYTE_TOKENIZER else model.tokenizer
    for field, uri in (("model.uri", model.uri), ("model.tokenizer", tokenizer)):
        # If `models` is here, `models/first` is a path, though its export may be yet to come.
        name = _HUB_NAME.fullmatch((uri or "").rstrip("/"))
        if name and not (os.path.lexists(name[0]) or os.path.lexists(name["owner"])):
            yield Slip(
                f"{field} is {uri}, which is read as a local path, and is not here. For the Hub's "
                f"model, write hf://{name[0]}. For a folder, validate where it is, or write "
                f"./{uri} in a new run.",
                is_error=not (spec.image or spec.pod_template),
            )


def _impossible_pools(spec: AnyJobSpec, known: Sequence[NamedPool]) -> Iterator[Slip]:
    """Yield each entry of `pools` that no chart can have as a pool's name.

    Other unknown entries pass, since the cluster's chart may have more pools than `known`.
    """
    for name in spec.pools:
        if not (re.fullmatch(DNS_LABEL, name) or matching(name, known)):
            meant = "-".join(re.findall(r"[a-z0-9]+", name.lower()))
            is_error = meant == CPU_POOL or bool(matching(meant, known))
            names = ", ".join(pool.name for pool in known)
            cure = f"Write {meant}" if is_error else f"Name a pool, such as {names}"
            yield Slip(
                f"pools has {name}, and a pool's name has only lower-case letters, digits and "
                f"`-`. {cure}. If it is a family in your chart, pass its values with --values.",
                is_error,
            )
