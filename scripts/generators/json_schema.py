"""The manifest's JSON Schema, for editors. It is the CRD's schema in the standard dialect."""

import json

from mptj_api import names
from mptj_api.crd import OpenApiSchema, schema_of
from mptj_api.spec import Manifest

PATH = f"schemas/{names.KIND.lower()}.json"


def _standard(node: OpenApiSchema, *, optional: bool = False) -> OpenApiSchema:
    """Spell out what the API server implies: unknown fields are errors, and null is unset."""
    result = {key: value for key, value in node.items() if not key.startswith("x-kubernetes-")}
    if "x-kubernetes-int-or-string" in node:
        result["type"] = ["integer", "string"]
    for bound in ("minimum", "maximum"):
        if (exclusive := f"exclusive{bound.title()}") in node:
            result[exclusive] = result.pop(bound)
    if "items" in node:
        result["items"] = _standard(node["items"])
    if "additionalProperties" in node:
        result["additionalProperties"] = _standard(node["additionalProperties"], optional=True)
    if "properties" in node:
        result["additionalProperties"] = False
        result["properties"] = {
            name: _standard(child, optional=name not in node.get("required", ()))
            for name, child in node["properties"].items()
        }
    if optional:
        types = result["type"]
        result["type"] = [*(types if isinstance(types, list) else [types]), "null"]
        if "enum" in node:
            result["enum"] = [*node["enum"], None]
    return result


def files() -> dict[str, str]:
    schema = _standard(schema_of(Manifest))
    # These are Kubernetes' to fill, as in what `kubectl get` prints.
    schema["properties"]["metadata"]["additionalProperties"] = True
    schema["properties"]["status"] = {"type": ["object", "null"]}
    head = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Generated from api/ by `make generate`.",
        "title": names.KIND,
    }
    return {PATH: json.dumps(head | schema, indent=2) + "\n"}
