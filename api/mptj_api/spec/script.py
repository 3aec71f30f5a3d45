"""`spec.script`, and the rules against fields that only mptj's own trainer obeys."""

from collections.abc import Container, Iterator
from functools import reduce
from typing import Annotated, Any

from pydantic import Field
from pydantic.alias_generators import to_camel

from mptj_api import uris
from mptj_api.spec.base import MAX_URI_LENGTH, Part, Rule, exactly_one

_Argument = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00]*$")]


class ScriptSpec(Part):
    """Your own script, which runs under torchrun. Set exactly one of `path` and `module`."""

    path: str | None = Field(default=None, max_length=MAX_URI_LENGTH, pattern=uris.pattern("pvc"))
    """A Python file on a claim, or in the image."""
    module: str | None = Field(default=None, max_length=253, pattern=r"^\w+(\.\w+)*$")
    """A module to run, as with `python -m`."""
    args: list[_Argument] | None = Field(default=None, max_length=128)
    """The script's arguments. No shell expands them."""

    rules = (exactly_one("path", "module"),)


def refused_beside_script(name: str, part: type[Part], *, obeyed: Container[str]) -> Iterator[Rule]:
    """Yield rules that keep a part's fields at their defaults in a script's job, but `obeyed`."""
    for path, default in _leaves(part, (name,)):
        if path[1] not in obeyed:
            yield _keeps_default(path, default)


def _leaves(part: type[Part], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, field in part.model_fields.items():
        default = field.get_default(call_default_factory=True)
        if isinstance(default, Part):
            yield from _leaves(type(default), (*path, name))
        else:
            yield (*path, name), default


def _keeps_default(path: tuple[str, ...], default: Any) -> Rule:
    dotted = ".".join(map(to_camel, path))
    if default is None:
        unchanged = f"!has(self.{dotted})"
    elif isinstance(default, str):
        unchanged = f"self.{dotted} == '{default}'"
    elif isinstance(default, bool):
        unchanged = f"{'' if default else '!'}self.{dotted}"
    else:
        unchanged = f"double(self.{dotted}) == {float(default)}"
    return Rule(
        f"only mptj's own trainer obeys {dotted}, so remove it beside script",
        f"!has(self.script) || {unchanged}",
        lambda spec: spec.script is None or reduce(getattr, path, spec) == default,
    )
