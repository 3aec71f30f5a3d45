"""docs/fields.md: every field of the manifest, and the public fields of status.

A rule across fields is told in a description, where `kubectl explain` shows it too.
"""

import json
from collections.abc import Iterator

from pydantic.alias_generators import to_camel

from mptj_api import names
from mptj_api.crd import OpenApiSchema, schema_of
from mptj_api.spec import AnyJobSpec
from mptj_api.spec.job import SCRIPT_MAY_SET
from mptj_api.status import JobStatus
from mptj_api.status.public import PublicStatus

_INTRODUCTION = f"""\
<!-- Generated from api/ by `make generate`. -->
# Fields

A job has `apiVersion: {names.API_VERSION}` and `kind: {names.KIND}`. This page lists
its fields, as `kubectl explain {names.SHORT_NAME}.spec` does. To check a manifest, use
[`mptj validate`](commands.md#mptj-validate) or [your editor](commands.md#editors).

These parts of `spec` can't change while the job exists, except where a field says so:
{", ".join(f"`{to_camel(name)}`" for name in AnyJobSpec.immutable)}.
"""
_NODE_LISTS = ("suspect", "badPeerAccess", "brokenLink", "avoided", "faulty", "slow")
_PUBLIC_MEMORY = {
    "recovery": ("remedies", *(f"{name}Nodes" for name in _NODE_LISTS), "bans", "wrongResults"),
    "usage": ("gpuSeconds", "keptGpuSeconds", "gpus", "since"),
    "current": ("setup",),
    "givenUp": ("gangScheduler", "name"),
}
"""The parts of the operator's memory that users read too."""
_STATUS_NOTE = "Fields that are not listed here are internal, and may change in any release."
_ONE_ROW = ("env", "eval", "lastCheckpoint", "lastSnapshot", "recovery.bans", "givenUp")
"""Fields whose descriptions name their own fields, which therefore get no rows."""


def _kind(node: OpenApiSchema) -> str:
    if "enum" in node:
        return ", ".join(f"`{value}`" for value in node["enum"])
    if "x-kubernetes-int-or-string" in node and "pattern" in node:
        return f"integer or `{node['pattern'].strip('^$')}`"
    if node.get("type") == "array":
        return f"list of {_kind(node['items'])}"
    if "additionalProperties" in node:
        return f"map to {_kind(node['additionalProperties'])}"
    return str(node.get("type", "quantity"))


def _cells(name: str, node: OpenApiSchema, parent: OpenApiSchema) -> list[str]:
    """Return the type, default and meaning of a field of the spec."""
    value = node.get("default")
    shown = "" if value in (None, []) or isinstance(value, dict) else f"`{json.dumps(value)}`"
    required = name in parent.get("required", ())
    return [_kind(node), "required" if required else shown, node.get("description", "")]


def _meaning(node: OpenApiSchema) -> str:
    """Return what a field of status means. `kubectl explain` has its type."""
    return node.get("description", "") + (f" One of {_kind(node)}." if "enum" in node else "")


def _rows(node: OpenApiSchema, prefix: str, *, of_spec: bool) -> Iterator[str]:
    for name, child in node.get("properties", {}).items():
        cells = [
            f"`{prefix}{name}`",
            *(_cells(name, child, node) if of_spec else [_meaning(child)]),
        ]
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        if prefix + name not in _ONE_ROW:
            path = f"{prefix}{name}{'[]' if 'items' in child else ''}."
            yield from _rows(child.get("items", child), path, of_spec=of_spec)


def _script_note() -> str:
    parts = ", ".join(f"`{part}`" for part in SCRIPT_MAY_SET)
    allowed = (f"`{part}.{to_camel(name)}`" for part, own in SCRIPT_MAY_SET.items() for name in own)
    return f"Of {parts}, a job with a script may set only: {', '.join(allowed)}."


def _section(path: str, node: OpenApiSchema, *, of_spec: bool = True) -> Iterator[str]:
    headings = ["Field", *(["Type", "Default"] if of_spec else []), "Meaning"]
    yield from (f"## {path}", "", node.get("description", ""), "")
    yield from (f"| {' | '.join(headings)} |", "|---" * len(headings) + "|")
    yield from (*_rows(node, "", of_spec=of_spec), "")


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
    parts["script"]["description"] += f" {_script_note()}"
    plain = tuple(name for name in spec["properties"] if name not in parts)
    lines = [_INTRODUCTION, *_section("spec", _only(spec, plain))]
    for name, node in parts.items():
        lines += _section(f"spec.{name}", node)
    lines += _section("status", _public_status(), of_spec=False)
    return {"docs/fields.md": "\n".join(lines)}
