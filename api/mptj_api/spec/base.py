"""What all parts of the spec share: strict fields, and rules that Python and CEL both enforce."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from mptj_api.wire import Record

Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Field(ge=0, le=2**31 - 1)]
Ratio = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1, max_length=253)]
MAX_URI_LENGTH = 2048
DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
"""The pattern of a DNS label, such as a namespace's or a pool's name, without its length limit."""


@dataclass(frozen=True)
class Rule:
    """A check across fields, written once for `mptj validate` and once for the API server."""

    message: str
    cel: str
    holds: Callable[[Any], bool]


def _given(part: Any, field: str) -> bool:
    return getattr(part, field) is not None


def exactly_one(*fields: str) -> Rule:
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


class Part(Record):
    """A part of the manifest. Unlike other records it refuses unknown fields: they are typos."""

    model_config = ConfigDict(extra="forbid")

    rules: ClassVar[tuple[Rule, ...]] = ()
    immutable: ClassVar[tuple[str, ...]] = ()
    """Fields that the API server keeps from changing."""

    @model_validator(mode="after")
    def _obey_rules(self) -> Self:
        if broken := [rule.message for rule in self.rules if not rule.holds(self)]:
            raise ValueError("; ".join(broken))
        return self
