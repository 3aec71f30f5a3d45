"""Names that the API server takes, and that are unlikely to lead to a model or a pool.

Only `mptj validate` refuses them, so a job that is stored, or a run that has begun, goes on.
"""

import os
import re
from collections.abc import Iterator, Sequence

from mptj_api.sizing.hardware import NamedPool, matching
from mptj_api.spec import AnyJobSpec
from mptj_api.spec.presets import BYTE_TOKENIZER

_HUB_NAME = re.compile(r"(?P<owner>\w[-.\w]*)(/\w[-.\w]*)?(@.+)?")
_POOL_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?")


def bare_hub_names(spec: AnyJobSpec) -> Iterator[str]:
    """Yield the cause and cure for each relative path that reads as a Hub name and is not here."""
    if not (model := spec.model):
        return
    tokenizer = None if model.tokenizer == BYTE_TOKENIZER else model.tokenizer
    for field, uri in (("model.uri", model.uri), ("model.tokenizer", tokenizer)):
        # If `models` is here, `models/first` is a path, though its export may be yet to come.
        name = _HUB_NAME.fullmatch(uri or "")
        if name and not (os.path.lexists(name[0]) or os.path.lexists(name["owner"])):
            yield (
                f"{field} is {uri}, which names a folder, and there is no such folder here. "
                f"For the Hub's model, write hf://{uri}. For a folder, validate where it is, "
                f"or write ./{uri} in a new run."
            )


def may_bring_folders(spec: AnyJobSpec) -> bool:
    """Whether the job's pods may have a relative path that this machine lacks."""
    return bool(spec.image or spec.pod_template)


def impossible_pools(spec: AnyJobSpec, known: Sequence[NamedPool]) -> Iterator[str]:
    """Yield the cause and cure for each entry of `pools` that no chart can have as a pool's name.

    Other unknown entries pass, since the cluster's chart may have more pools than `known`.
    """
    for name in spec.pools:
        if not (_POOL_NAME.fullmatch(name) or matching(name, known)):
            meant = "-".join(re.findall(r"[a-z0-9]+", name.lower()))
            names = ", ".join(pool.name for pool in known)
            cure = f"Write {meant}" if matching(meant, known) else f"Name a pool, such as {names}"
            yield (
                f"pools has {name}, and a pool's name has only lower-case letters, digits and "
                f"`-`. {cure}. If it is a family in your chart, pass its values with --values."
            )
