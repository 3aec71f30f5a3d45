"""docs/fields.md: every field of the manifest, and the public fields of status."""

import json
from collections.abc import Iterator

from pydantic.alias_generators import to_camel

from mptj_api import names
from mptj_api.crd import OpenApiSchema, schema_of
from mptj_api.spec import AnyJobSpec
from mptj_api.status import JobStatus
from mptj_api.status.public import PublicStatus
from scripts.generators.json_schema import PATH as SCHEMA_PATH

_INTRODUCTION = f"""\
<!-- Generated from api/ by `make generate`. -->
# Fields

A job has `apiVersion: {names.API_VERSION}` and `kind: {names.KIND}`.
`kubectl explain {names.SHORT_NAME}.spec` shows the same text, and `mptj validate JOB.yaml` checks a
manifest. These parts of `spec` can't change while the job exists:
{", ".join(f"`{to_camel(name)}`" for name in AnyJobSpec.immutable)},
but for the checkpoint interval and count.

For completion and checks as you type, point your editor at [the JSON Schema](../{SCHEMA_PATH})
in your clone. Editors with yaml-language-server, such as VS Code with the YAML extension, take
this as a manifest's first line. The path may be relative to the manifest. Rules across fields are
left to `mptj validate`.

```
# yaml-language-server: $schema=/path/to/mptj/{SCHEMA_PATH}
```
"""
_NODE_LISTS = ("suspect", "badPeerAccess", "brokenLink", "avoided", "faulty", "slow")
_PUBLIC_MEMORY = {
    "recovery": ("remedies", *(f"{name}Nodes" for name in _NODE_LISTS), "bans", "wrongResults"),
    "usage": ("gpuSeconds", "keptGpuSeconds", "gpus", "since"),
    "current": ("setup",),
    "givenUp": ("gangScheduler", "name"),
}
"""The parts of the operator's memory that users read too."""
_STATUS_NOTE = (
    "Status has other fields too. They are the operator's memory, and may change in any release."
)


def _kind(node: OpenApiSchema) -> str:
    if "enum" in node:
        return ", ".join(f"`{value}`" for value in node["enum"])
    if "x-kubernetes-int-or-string" in node and "pattern" in node:
        return f"integer or `{node['pattern'].strip('^$')}`"
    if node.get("type") == "array":
        return f"list of {_kind(node['items'])}"
    if "additionalProperties" in node:
        return f"map to {_kind(node['additionalProperties'])}"
    return "time" if node.get("format") == "date-time" else str(node.get("type", "quantity"))


def _rows(node: OpenApiSchema, prefix: str, *, defaults: bool) -> Iterator[str]:
    for name, child in node.get("properties", {}).items():
        cells = [f"`{prefix}{name}`", _kind(child), child.get("description", "")]
        if defaults:
            value = child.get("default")
            shown = "" if value in (None, {}, []) else f"`{json.dumps(value)}`"
            cells.insert(2, "required" if name in node.get("required", ()) else shown)
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        path = f"{prefix}{name}{'[]' if 'items' in child else ''}."
        yield from _rows(child.get("items", child), path, defaults=defaults)


def _rules(node: OpenApiSchema, path: str) -> Iterator[str]:
    for rule in node.get("x-kubernetes-validations", ()):
        yield f"- `{path}`: {rule['message']}."
    for name, child in node.get("properties", {}).items():
        yield from _rules(child.get("items", child), f"{path}.{name}")


def _section(path: str, node: OpenApiSchema, *, defaults: bool = True) -> Iterator[str]:
    headings = ["Field", "Type", *(["Default"] if defaults else []), "Meaning"]
    yield from (f"## {path}", "", node.get("description", ""), "")
    yield from (f"| {' | '.join(headings)} |", "|---" * len(headings) + "|")
    yield from (*_rows(node, "", defaults=defaults), "")
    if rules := list(_rules(node, path)):
        yield from (*rules, "")


def _only(node: OpenApiSchema, fields: tuple[str, ...]) -> OpenApiSchema:
    """Return the schema of an object, or of a list of objects, with only these fields."""
    if "items" in node:
        return node | {"items": _only(node["items"], fields)}
    return node | {"properties": {name: node["properties"][name] for name in fields}}


def _public_status() -> OpenApiSchema:
    public, whole = schema_of(PublicStatus), schema_of(JobStatus)["properties"]
    memory = {name: _only(whole[name], fields) for name, fields in _PUBLIC_MEMORY.items()}
    description = f"{public['description']} {_STATUS_NOTE}"
    return public | {"description": description, "properties": public["properties"] | memory}


def files() -> dict[str, str]:
    spec = schema_of(AnyJobSpec)
    parts = {name: node for name, node in spec["properties"].items() if "properties" in node}
    summary = spec["properties"] | {
        name: {"type": "object", "description": f"See [spec.{name}](#spec{name.lower()})."}
        for name in parts
    }
    lines = [_INTRODUCTION, *_section("spec", spec | {"properties": summary})]
    for name, node in parts.items():
        lines += _section(f"spec.{name}", node)
    lines += _section("status", _public_status(), defaults=False)
    return {"docs/fields.md": "\n".join(lines)}
