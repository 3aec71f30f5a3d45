"""What all parts of the spec share: strict fields, and rules that Python and CEL both enforce."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Annotated, Any, ClassVar, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from mptj_api.wire import Record

Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Field(ge=0, le=2**31 - 1)]
Ratio = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1, max_length=253)]
MAX_URI_LENGTH = 2048


@dataclass(frozen=True)
class Rule:
    """A check across fields, written once for `mptj validate` and once for the API server."""

    message: str
    cel: str
    holds: Callable[[Any], bool]


def _given(part: Any, field: str) -> bool:
    return getattr(part, field) is not None


def exactly_one(first: str, second: str, *more: str) -> Rule:
    fields = first, second, *more
    names = [to_camel(field) for field in fields]
    return Rule(
        f"set exactly one of {', '.join(names[:-1])} and {names[-1]}",
        f"[{', '.join(f'has(self.{name})' for name in names)}].exists_one(given, given)",
        lambda part: sum(_given(part, field) for field in fields) == 1,
    )


def at_most_one(first: str, second: str) -> Rule:
    one, other = to_camel(first), to_camel(second)
    return Rule(
        f"set {one} or {other}, not both",
        f"!(has(self.{one}) && has(self.{other}))",
        lambda part: not (_given(part, first) and _given(part, second)),
    )


class FieldAt(Record):
    """A value, and its place in a spec."""

    path: list[str | int]
    value: Any = None

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    def put_into(self, fields: Any) -> None:
        for key in self.path[:-1]:
            fields = fields.setdefault(key, {}) if isinstance(key, str) else fields[key]
        fields[self.path[-1]] = self.value


class Part(Record):
    """A part of the manifest. Unlike other records it refuses unknown fields: they are typos."""

    model_config = ConfigDict(extra="forbid")

    rules: ClassVar[tuple[Rule, ...]] = ()
    immutable: ClassVar[tuple[str, ...]] = ()
    """Fields that the API server keeps from changing."""

    @classmethod
    def without_unknown_fields(cls, fields: Any) -> tuple[Self, tuple[FieldAt, ...]]:
        """For what the API server took: there, an unknown field is a later release's and no typo.

        Returns those fields too.
        """
        try:
            return cls.model_validate(fields), ()
        except ValidationError as error:
            unknown = [each["loc"] for each in error.errors() if each["type"] == "extra_forbidden"]
        fields = deepcopy(fields)
        removed = [
            FieldAt(path=[*path], value=reduce(getitem, path[:-1], fields).pop(path[-1]))
            for path in unknown
        ]
        return cls.model_validate(fields), tuple(removed)

    @model_validator(mode="after")
    def _obey_rules(self) -> Self:
        if broken := [rule.message for rule in self.rules if not rule.holds(self)]:
            raise ValueError("; ".join(broken))
        return self
