"""The tables in docs/metrics.md. The rest of that page is written by hand."""

import re
from collections.abc import Mapping

from mptj_api.metrics import METRICS, OPERATOR_METRICS, Definition
from scripts.generate import ROOT

PAGE = "docs/metrics.md"


def _table(metrics: Mapping[str, Definition]) -> str:
    rows = ["| Metric | Meaning |", "|---|---|"]
    for name, definition in metrics.items():
        labels = f"{{{','.join(definition.labels)}}}" if definition.labels else ""
        rows.append(f"| `{name}{labels}` | {definition.help} |")
    return "\n".join(rows)


def files() -> dict[str, str]:
    tables = {"job": _table(METRICS), "operator": _table(OPERATOR_METRICS)}
    text = re.sub(
        r"(<!-- make generate: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{tables[match[2]]}\n\n{match[3]}",
        (ROOT / PAGE).read_text(),
        flags=re.DOTALL,
    )
    return {PAGE: text}
