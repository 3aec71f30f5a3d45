"""Whether a job's pods have room in their annotations for the spec and the roster."""

import json

from mptj_api import names
from mptj_api.wire import by_path
from mptj_operator.config import Pool
from mptj_operator.planning.draft import Draft
from mptj_operator.planning.pods import replicas

LIMIT_BYTES = 256 * 1024
"""The API server's limit on the keys and values of an object's annotations together."""
LATER_BYTES = 4096
"""For what comes after a pod is built: its token, the roster's other fields, and the CNI's."""
BYTES_A_WORKER = 2 * 42
"""A roster may hold a quoted IPv6 address for each peer, and for each worker that has left."""


def overflow(draft: Draft, pool: Pool, workers: int) -> str | None:
    """Return the cause and the cure, if the annotations may not fit with that many workers."""
    annotations = dict(replicas.sample_pod(draft, pool)["metadata"]["annotations"])
    fixed = LATER_BYTES + sum(len(f"{key}{text}".encode()) for key, text in annotations.items())
    most_workers = (LIMIT_BYTES - fixed) // BYTES_A_WORKER
    if workers <= most_workers:
        return None
    parts = by_path(json.loads(annotations.pop(names.ASSIGNMENT_ANNOTATION)))
    parts |= {f"the podTemplate's annotation {key}": text for key, text in annotations.items()}
    largest = max(parts, key=lambda name: len(str(parts[name])))
    fewer = f"Set spec.workers to at most {most_workers}, or shorten" if most_workers > 0 else ""
    tokens = " Many added tokens belong in a tokenizer of your own, named in model.tokenizer."
    return (
        f"A pod's annotations hold the spec and the workers' addresses, and would need "
        f"{-(-(fixed + workers * BYTES_A_WORKER) // 1024)} KiB where Kubernetes allows 256. "
        f"{fewer or 'Shorten'} {largest[:300]}, the largest part."
        + (tokens if "addTokens" in largest else "")
    )
