"""The chart's values: their reference page, and the schema that Helm checks them against."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from mptj_api.sizing.hardware import CATALOGUE
from mptj_operator.config import Config

VALUES = Path(__file__).parents[2] / "charts" / "mptj" / "values.yaml"
_KEY = re.compile(r"( *)(\w+):")
_TYPES = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_PULL_POLICY = {"enum": ["Always", "IfNotPresent", "Never"]}
_LABEL = {"type": "string", "pattern": "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"}
_NAMESPACES = {"items": _LABEL, "uniqueItems": True}
_SECRETS = {"items": {"type": "object", "required": ["name"]}}
# Kubernetes reads a rule with no `from` as "from anywhere", so a slip there would open every job.
_INGRESS = {
    "items": {
        "type": "object",
        "additionalProperties": False,
        "required": ["from"],
        "properties": {"from": {"type": "array", "minItems": 1}, "ports": {"type": "array"}},
    }
}

Schema = dict[str, Any]


def documented() -> Iterator[tuple[str, Any, str]]:
    """The path, default and description of each value that has a `# --` comment above it."""
    text = VALUES.read_text()
    defaults = yaml.safe_load(text)
    path: list[str] = []
    words: list[str] = []
    for line in text.splitlines():
        comment = line.strip()
        if comment.startswith("# -- ") or (words and comment.startswith("#")):
            words.append(comment.removeprefix("# ").removeprefix("-- "))
        elif key := _KEY.match(line):
            path[len(key[1]) // 2 :] = [key[2]]
            if words:
                value = defaults
                for name in path:
                    value = value[name]
                yield ".".join(path), value, " ".join(words)
                words = []


def _refinements(config: Schema) -> dict[str, Schema]:
    """What a default's type does not tell. The operator's own model knows the most of it."""
    known = config["properties"]
    timing = config["$defs"].pop("Timing")["properties"]
    return {
        **{name: known[name] for name in ("gangScheduler", "gpus", "pools")},
        **{f"timing.{name}": schema for name, schema in timing.items()},
        **{f"{part}.image.pullPolicy": _PULL_POLICY for part in ("operator", "trainer")},
        **{
            f"{part}.image.tag": {"type": ["string", "integer"]} for part in ("operator", "trainer")
        },
        **{f"{part}.imagePullSecrets": _SECRETS for part in ("operator", "trainer")},
        "extraPools": known["pools"],
        "operator.logLevel": known["logLevel"],
        "operator.replicas": {"minimum": 0},
        "watchNamespaces": _NAMESPACES,
        "networkPolicy.namespaces": _NAMESPACES,
        "networkPolicy.metricsNamespaces": _NAMESPACES,
        "networkPolicy.workerIngress": _INGRESS,
    }


def _section() -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": {}}


def schema() -> Schema:
    config = Config.model_json_schema()
    refinements = _refinements(config)
    config["$defs"]["Pool"]["properties"]["name"] = _LABEL
    # The chart takes this setting out, so the operator's model lacks it.
    pool = config["$defs"]["Pool"]
    yielding = pool | {"properties": pool["properties"] | {"yields": {"type": "boolean"}}}
    refinements["pools"] = refinements["pools"] | {"items": yielding}
    config["$defs"]["Gpu"]["additionalProperties"] = False
    root = {"$schema": "https://json-schema.org/draft/2020-12/schema", **_section()}
    root["properties"]["global"] = {"type": "object"}  # Helm adds it to a subchart's values.
    for path, default, description in documented():
        *parents, name = path.split(".")
        node = root
        for parent in parents:
            node = node["properties"].setdefault(parent, _section())
        own = {"type": _TYPES[type(default)]} | refinements.get(path, {})
        node["properties"][name] = own | {"description": description}
    return root | {"$defs": config["$defs"]}


def page() -> str:
    rows = []
    for path, default, description in documented():
        shown = json.dumps(default)
        shown = f"`{shown}`" if len(shown) <= 40 else "see `values.yaml`"
        rows.append(f"| `{path}` | {shown} | {description} |")
    return "\n".join(
        [
            "<!-- Generated from charts/mptj/values.yaml by `make generate`. -->",
            "# Chart values",
            "",
            "Helm refuses a value that is not listed here. [Install](install.md) shows the usual",
            "settings, and [Pools and queues](scheduling.md#pools) shows how to describe a pool.",
            "",
            "| Value | Default | Meaning |",
            "|---|---|---|",
            *rows,
            "",
            "A pool's `gpu` names an entry of `gpus`, or a GPU in the built-in catalogue:",
            ", ".join(f"`{name}`" for name in CATALOGUE) + ".",
            "",
        ]
    )


def files() -> dict[str, str]:
    return {
        "docs/values.md": page(),
        "charts/mptj/values.schema.json": json.dumps(schema(), indent=2) + "\n",
    }
