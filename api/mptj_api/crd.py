"""The CustomResourceDefinition, generated from the models."""

from typing import Any

from pydantic.alias_generators import to_camel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from mptj_api import names
from mptj_api.protocol.down import Settings
from mptj_api.spec import AnyJobSpec, Manifest
from mptj_api.spec.base import Part
from mptj_api.spec.job import MAX_NAME_LENGTH
from mptj_api.status import JobStatus
from mptj_api.wire import Record

OpenApiSchema = dict[str, Any]

_COLUMNS = (
    ("Phase", "string", ".status.phase"),
    ("Workers", "integer", ".status.workers"),
    ("Pool", "string", ".status.pool"),
    ("Precision", "string", ".status.precision"),
    ("Step", "integer", ".status.progress.step"),
    ("Loss", "number", ".status.progress.loss"),
    ("Tokens/s", "number", ".status.progress.tokensPerSecond"),
    ("Age", "date", ".metadata.creationTimestamp"),
)


class _Generator(GenerateJsonSchema):
    """Adds CEL rules, and the defaults that come from factories."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        model = schema["cls"]
        if not issubclass(model, Part):
            return result
        if model.rules:
            result["x-kubernetes-validations"] = [
                {"rule": rule.cel, "message": rule.message} for rule in model.rules
            ]
        for name, field in model.model_fields.items():
            if field.default_factory:
                value = field.get_default(call_default_factory=True)
                # The API server checks a default against the rules before it fills in its fields.
                default = value.to_dict() if isinstance(value, Part) else value
                result["properties"][to_camel(name)]["default"] = default
        return result


def _structural(
    node: OpenApiSchema, definitions: OpenApiSchema, *, defaults: bool
) -> OpenApiSchema:
    """Rewrite JSON Schema in the subset that the API server takes: no references, no nulls."""
    node = dict(node)
    if options := node.pop("anyOf", None):
        (only,) = (option for option in options if option.get("type") != "null")
        node = only | node
    if reference := node.pop("$ref", None):
        node = definitions[reference.rpartition("/")[2]] | node
    node.pop("title", None)
    if node.get("default") is None or not defaults:
        node.pop("default", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    for bound in ("minimum", "maximum"):
        if (flag := f"exclusive{bound.title()}") in node:
            node[bound], node[flag] = node[flag], True
    if isinstance(node.get("additionalProperties"), bool) and node.pop("additionalProperties"):
        node["x-kubernetes-preserve-unknown-fields"] = True
    for key in node.keys() & {"items", "additionalProperties"}:
        node[key] = _structural(node[key], definitions, defaults=defaults)
    if "properties" in node:
        node["properties"] = {
            name: _structural(child, definitions, defaults=defaults)
            for name, child in node["properties"].items()
        }
    return node


def schema_of(model: type[Record]) -> OpenApiSchema:
    """The structural schema of a model. Only the spec has defaults for the API server to fill."""
    full = model.model_json_schema(schema_generator=_Generator)
    return _structural(full, full.pop("$defs", {}), defaults=issubclass(model, Part))


def _add_rule(node: OpenApiSchema, rule: str, message: str) -> None:
    node.setdefault("x-kubernetes-validations", []).append({"rule": rule, "message": message})


def _unchanged(name: str, node: OpenApiSchema) -> tuple[str, str]:
    """Return the rule that keeps a part unchanged but for its `Settings`, and the message."""
    fields = node.get("properties", {})
    live = [each for each in map(to_camel, Settings.model_fields) if each in fields]
    same = (
        f"(has(self.{each}) ? has(oldSelf.{each}) && self.{each} == oldSelf.{each} "
        f": !has(oldSelf.{each}))"
        for each in fields
        if each not in live
    )
    but = f", but for {', '.join(live)}" if live else ""
    return (
        " && ".join(same) if live else "self == oldSelf",
        f"{name} can't change while the job exists{but}. Delete the job and apply it again: the "
        "same run resumes from its output folder",
    )


def _root_schema() -> OpenApiSchema:
    spec, status = schema_of(AnyJobSpec), schema_of(JobStatus)
    for name in map(to_camel, AnyJobSpec.immutable):
        _add_rule(spec["properties"][name], *_unchanged(name, spec["properties"][name]))
    message = "script can't be added or removed. Delete the job and apply it again"
    _add_rule(spec, "has(self.script) == has(oldSelf.script)", message)
    message = "workers must be at least 1. To stop the job and free its GPUs, set spec.suspend"
    _add_rule(spec["properties"]["workers"], "self >= 1", message)
    status["properties"]["conditions"] |= {
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    }
    return {
        "type": "object",
        "description": Manifest.__doc__,
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {
                "type": "object",
                "properties": {"name": {"type": "string", "maxLength": MAX_NAME_LENGTH}},
            },
            "spec": spec,
            "status": status,
        },
    }


def custom_resource_definition() -> OpenApiSchema:
    version = {
        "name": names.VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": [
            *({"name": name, "type": kind, "jsonPath": path} for name, kind, path in _COLUMNS),
            {"name": "Activity", "type": "string", "jsonPath": ".status.activity", "priority": 1},
        ],
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.workers",
                "statusReplicasPath": ".status.workers",
                "labelSelectorPath": ".status.selector",
            },
        },
        "schema": {"openAPIV3Schema": _root_schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names.PLURAL}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": names.KIND,
                "listKind": f"{names.KIND}List",
                "plural": names.PLURAL,
                "singular": names.KIND.lower(),
                "shortNames": [names.SHORT_NAME],
            },
            "versions": [version],
        },
    }
