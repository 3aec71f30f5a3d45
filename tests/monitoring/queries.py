"""The PromQL of the shipped dashboards, and which of it a Prometheus has data for."""

import json
import math
from string import Template
from typing import Any
from urllib.parse import urlencode

from scripts.generate import ROOT
from tests.cluster.machine import loopback

GPU_ONLY_PANELS = frozenset({"MFU", "MFU by job", "GPU memory"})
FP8_ONLY_PANELS = frozenset({"FP8 error", "Layers moved to BF16"})
EXPERTS_ONLY_PANELS = frozenset({"Busiest expert"})
EMPTY_WHEN_HEALTHY = frozenset({"Bad nodes"})
STEP_SECONDS = 1


def dashboards() -> dict[str, dict[str, Any]]:
    files = sorted((ROOT / "charts/mptj/files/dashboards").glob("*.json"))
    return {path.stem: json.loads(path.read_text()) for path in files}


def dashboard_queries(namespace: str, job: str, **given: str) -> dict[str, list[str]]:
    """The queries of each panel and annotation, by title, for range queries at `STEP_SECONDS`."""
    variables = {
        "namespace": namespace,
        "training_job": job,
        "__interval": f"{STEP_SECONDS}s",
        "__rate_interval": "30s",
        "__range": "1m",
    } | given
    found: dict[str, list[str]] = {}
    for board in dashboards().values():
        titled = [(panel["title"], panel.get("targets", [])) for panel in board["panels"]]
        titled += [(note["name"], [note]) for note in board["annotations"].get("list", [])]
        for title, targets in titled:
            for target in targets:
                found.setdefault(title, []).append(Template(target["expr"]).substitute(variables))
    return found


def values(prometheus_url: str, query: str, start: float, end: float) -> list[float]:
    """The finite values of all series of a query, between two Unix times."""
    arguments = urlencode({"query": query, "start": start, "end": end, "step": STEP_SECONDS})
    answer = json.loads(loopback.get(f"{prometheus_url}/api/v1/query_range?{arguments}"))
    numbers = (float(value) for series in answer["data"]["result"] for _, value in series["values"])
    return list(filter(math.isfinite, numbers))


def panels_without_data(
    prometheus_url: str, namespace: str, job: str, start: float, end: float
) -> set[str]:
    """Panels with a query that returns nothing. Only `GPU_ONLY_PANELS` for an FP16 job on CPUs that
    has evaluated, checkpointed and ended a round between `start` and `end`. Those that are
    `EMPTY_WHEN_HEALTHY` are left out, and so are the panels of FP8 and of experts."""
    return {
        title
        for title, queries in dashboard_queries(namespace, job).items()
        if not all(values(prometheus_url, query, start, end) for query in queries)
    } - (EMPTY_WHEN_HEALTHY | FP8_ONLY_PANELS | EXPERTS_ONLY_PANELS)
