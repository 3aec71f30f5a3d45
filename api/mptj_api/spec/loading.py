"""Reading jobs from a file, accepting and refusing what `kubectl apply` does."""

import difflib
import json
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, ValidationError
from pydantic_core import ErrorDetails

from mptj_api import names, uris
from mptj_api.errors import BadInputError
from mptj_api.spec import JobSpec, Manifest
from mptj_api.spec.base import DNS_LABEL, Part
from mptj_api.spec.documents import MAX_BYTES, DocumentError, LocatedValue, read_documents
from mptj_api.spec.job import Metadata, spec_class
from mptj_api.spec.other_names import OUR_FIELDS, WHY_NO_FIELD, plain
from mptj_api.spec.overrides import Override

_Path = tuple[str | int, ...]

_MOST_PROBLEMS = 50
_TYPES = {
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "a string",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}
_SET_BY_KUBERNETES = (
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
)

_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_Key = Annotated[str, Field(pattern=rf"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?{_WORD}$")]
_Label = Annotated[str, Field(pattern=rf"^({_WORD})?$")]


class _Problem(NamedTuple):
    line: int | None
    text: str
    options: tuple[str, ...] = ()

    def place(self, path: Path) -> str:
        options = " ".join(dict.fromkeys(self.options))
        if not self.line:
            return options or str(path)
        return f"{path}:{self.line} with {options}" if options else f"{path}:{self.line}"


class _Metadata(Metadata, Part):
    """What the API server checks of any object's metadata."""

    namespace: str = Field(default="default", max_length=63, pattern=rf"^{DNS_LABEL}$")
    labels: dict[_Key, _Label] = Field(default_factory=dict)
    annotations: dict[_Key, str] = Field(default_factory=dict)


class _Applied(Manifest):
    metadata: _Metadata


class _AppliedToTrainer(_Applied):
    """A job with no script. Validation names its missing parts along with the other problems."""

    spec: JobSpec


def load_manifests(
    path: Path, overrides: Sequence[str] = (), *, only: str | None = None
) -> list[Manifest]:
    """Every job in a YAML or JSON file, of which there must be one. Other kinds are skipped.

    `overrides` are as `--set` takes them. `only` chooses jobs by the name that the file gives them.
    """
    return load_objects_and_jobs(path, overrides, only=only)[1]


def load_objects_and_jobs(
    path: Path, overrides: Sequence[str] = (), *, only: str | None = None
) -> tuple[list[dict[str, Any]], list[Manifest]]:
    """Return the file's objects of every kind, ready for `kubectl apply`, and its jobs."""
    changes = [Override.parse(text) for text in overrides]
    roots, repeats = _read(path)
    problems = [_Problem(repeat.line, str(repeat)) for repeat in repeats]
    problems += filter(None, map(_misspelt_removal, changes))
    jobs, objects, has_job = [], [], False
    for node in _objects(roots):
        if not isinstance(node.value, dict) or not (node.value.get("kind") or _is_job(node.value)):
            why = "not a Kubernetes object. Give it apiVersion and kind."
            problems.append(_Problem(node.line, why))
        elif _is_job(node.value):
            has_job, chosen = True, only in (None, _name(node.value))
            for change in changes if chosen else ():
                node = change.apply(node)
            valid = _validate(node, problems)
            jobs += valid if chosen else []
        objects.append(node.value)
    if not has_job and not problems:
        problems.append(_Problem(None, f"holds no {names.KIND}. Is it the right file?"))
    if problems:
        raise _refusal(path, problems)
    return objects, jobs


def _read(path: Path) -> tuple[list[LocatedValue], list[DocumentError]]:
    try:
        with path.open("rb") as file:
            return read_documents(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise BadInputError(f"{path}: {error.strerror}. Give the path of a manifest.") from None
    except DocumentError as error:
        raise _refusal(path, [_Problem(error.line, str(error))]) from None


def _name(document: dict[str, Any]) -> object:
    metadata = document.get("metadata")
    return metadata.get("name") if isinstance(metadata, dict) else None


def _misspelt_removal(change: Override) -> _Problem | None:
    """Find a `--set PATH=null` that names no field. Validation would not see such a path."""
    path: _Path = ()
    for key in () if change.value else change.keys:
        path = (*path, int(key) if key.isdecimal() and len(key) < 10 else key)
        beside = _fields_beside(path)
        if beside and key not in beside and path[0] == "spec":
            return _Problem(0, f"{_dotted(path)}: {_unknown(path, _meant(path))}", (change.option,))
    return None


def _refusal(path: Path, problems: list[_Problem]) -> BadInputError:
    ordered = sorted(dict.fromkeys(problems), key=lambda problem: problem.line or 0)
    lines = [f"{problem.place(path)}: {problem.text}" for problem in ordered]
    if rest := lines[_MOST_PROBLEMS:]:
        lines[_MOST_PROBLEMS:] = [f"and {len(rest)} more"]
    return BadInputError(uris.redact("\n".join(lines)))


def _objects(nodes: list[LocatedValue]) -> Iterator[LocatedValue]:
    """The objects, with lists such as `kubectl get -o yaml` prints opened up."""
    for node in nodes:
        listed = isinstance(node.value, dict) and str(node.value.get("kind")).endswith("List")
        if listed and isinstance(node.value.get("items"), list):
            yield from _objects(list(node.children["items"].children.values()))
        else:
            yield node


def _is_job(document: dict[str, Any]) -> bool:
    """Whether a document is meant to be a job, so that a misspelt kind is reported."""
    group = str(document.get("apiVersion")).partition("/")[0]
    return group == names.GROUP or str(document.get("kind")).lower() == names.KIND.lower()


def _validate(node: LocatedValue, problems: list[_Problem]) -> list[Manifest]:
    document = _without_nulls(node.value)
    document.pop("status", None)
    if isinstance(metadata := document.get("metadata"), dict):
        unread = [*_SET_BY_KUBERNETES, *["namespace"] * (metadata.get("namespace") == "")]
        document["metadata"] = {key: metadata[key] for key in metadata if key not in unread}
    kind = _AppliedToTrainer if spec_class(document.get("spec")) is JobSpec else _Applied
    try:
        job = kind.model_validate(document, strict=True, by_alias=True, by_name=False)
    except ValidationError as failure:
        problems += _explain(node, failure.errors())
        return []
    metadata = Metadata(name=job.metadata.name, namespace=job.metadata.namespace)
    return [Manifest(**{**dict(job), "metadata": metadata})]


def _without_nulls(value: Any) -> Any:
    """Remove null fields as `kubectl apply` does, even from free-form parts like `config`."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _explain(root: LocatedValue, errors: list[ErrorDetails]) -> Iterator[_Problem]:
    guesses = {e["loc"]: _meant(e["loc"]) for e in errors if e["type"] == "extra_forbidden"}
    told = set(guesses.values())  # A field that is missing because it is misspelt is one problem.
    for error in errors:
        node, path = root, error["loc"]
        depth = 0
        while depth < len(path) and path[depth] in node.children:
            node, depth = node.children[path[depth]], depth + 1
        if error["type"] == "extra_forbidden":
            yield _at(node, path, _unknown(path, guesses[path]))
        elif error["type"] == "missing":
            if path not in told:
                yield _at(node, path, "is required. Add it.")
        elif (path := path[:depth]) not in told:  # The rest names the branch of a union.
            told.add(path)
            clash = node.line and node.options and error["type"] == "value_error"
            yield _at(node, path, _cause(error) + " --set PATH=null removes a field." * bool(clash))


def _at(node: LocatedValue, path: _Path, text: str) -> _Problem:
    return _Problem(node.line, f"{_dotted(path)}: {text}", node.options)


def _dotted(path: _Path) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")


def _unknown(path: _Path, meant: _Path | None) -> str:
    if why := WHY_NO_FIELD.get(plain(path[-1])):
        return f"unknown field. {why}, so remove it."
    if meant is None:
        return f"unknown field. The fields here are {', '.join(_fields_beside(path))}."
    shown = meant[-1] if meant[:-1] == path[:-1] else _dotted(meant)
    return f"unknown field. Did you mean {shown}?"


def _cause(error: ErrorDetails) -> str:
    kind, value, path = error["type"], error["input"], error["loc"]
    shown = _shown(value)
    if kind in _TYPES:
        return f"must be {_TYPES[kind]}, not {shown}.{_type_cure(kind, value, path)}"
    if kind == "value_error":
        return f"{error['ctx']['error']}."
    if kind == "string_pattern_mismatch" and path[1] in ("labels", "annotations"):
        cure = "Use up to 63 letters and digits, with `-`, `_` or `.` between."
        return f"{shown} is not valid. {cure}"
    if kind == "string_pattern_mismatch" and path[0] == "metadata":
        return f"{shown} is not a valid name. Use lower-case letters and digits, with `-` between."
    if kind == "string_pattern_mismatch":
        pattern = error["ctx"]["pattern"]
        schemes = [f"{name}://" for name in ("s3", "gs", "hf", "sample") if f"{name}://" in pattern]
        return f"{shown} is not a path or a URI of: pvc://claim/path, {', '.join(schemes)}."
    message = error["msg"].replace(" after validation", "").partition(" should ")[2] or error["msg"]
    return f"must {message}." if ", not " in message else f"must {message}, not {shown}."


def _shown(value: object) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return uris.redact(json.dumps(value, ensure_ascii=False))[:80]


def _type_cure(kind: str, value: object, path: _Path) -> str:
    if isinstance(value, bool | int | float) and (kind == "string_type" or "resources" in path):
        return " Put quotes around it."
    if kind in ("int_type", "float_type", "bool_type") and isinstance(value, str):
        return " Write it without quotes, commas or units."
    if path[:3] in (("spec", "data", "train"), ("spec", "data", "eval")):
        return " Write each source as `- uri: ...`."
    return " Begin each item with `- `." if kind == "list_type" else ""


@cache
def _known_paths() -> list[_Path]:
    """Every field of a manifest, with 0 for any index."""
    schema = _Applied.model_json_schema()

    def walk(node: dict[str, Any], path: _Path) -> Iterator[_Path]:
        node = node.get("anyOf", [node])[0]  # The other is null.
        node = schema["$defs"].get(node.get("$ref", "").rpartition("/")[2], node)
        if "items" in node:
            yield from walk(node["items"], (*path, 0))
        for name, child in node.get("properties", {}).items():
            yield (*path, name)
            yield from walk(child, (*path, name))

    return list(walk(schema, ()))


def _fields_beside(path: _Path) -> list[str]:
    parent = tuple(0 if isinstance(key, int) else key for key in path[:-1])
    return [str(known[-1]) for known in _known_paths() if known[:-1] == parent]


def _meant(path: _Path) -> _Path | None:
    """Guess which field was meant by an unknown field that is misspelt or wrongly indented."""
    if plain(path[-1]) in WHY_NO_FIELD:
        return None
    beside = {plain(name): name for name in _fields_beside(path)}
    elsewhere = [known for known in _known_paths() if plain(known[-1]) == plain(path[-1])]
    if len(elsewhere) == 1 and plain(path[-1]) not in beside:
        return elsewhere[0]
    if not elsewhere and (ours := OUR_FIELDS.get(plain(path[-1]))):
        return ("spec", *ours.split("."))
    close = difflib.get_close_matches(plain(path[-1]), beside, 1)
    return (*path[:-1], beside[close[0]]) if close else None
