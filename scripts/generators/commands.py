"""docs/commands.md: every command and option of `mptj`, from the command's own parser."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from typer.core import TyperArgument, TyperCommand, TyperOption
from typer.main import get_group

from mptj_cli.main import app
from scripts.generators.json_schema import PATH as SCHEMA_PATH

_SETUP = f"""\
## Shell completion

Run `mptj --install-completion` once, and open a new shell. To change no file, run
`eval "$(mptj --show-completion)"` in each bash session.

## Editors

[The JSON Schema](../{SCHEMA_PATH}) completes and checks fields as you type. With
yaml-language-server, as in VS Code's YAML extension, begin the manifest with this line. The path
may be relative to the manifest. Only `mptj validate` checks rules across fields.

```
# yaml-language-server: $schema=/path/to/mptj/{SCHEMA_PATH}
```
"""


def _cells(option: TyperOption) -> tuple[str, str]:
    """Return how the option is written, and what it means."""
    usage = " ".join(filter(None, ("/".join(option.opts), option.metavar)))
    default = f" Default: `{option.default}`." if option.default else ""
    return f"`{usage}`", f"{option.help}{' Required.' if option.required else default}"


def _options(command: TyperCommand) -> list[tuple[str, str]]:
    return [_cells(each) for each in command.params if isinstance(each, TyperOption)]


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    yield from (f"| {' | '.join(headings)} |", "|---" * len(headings) + "|")
    for cells in rows:
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
    yield ""


def _section(command: TyperCommand, options: list[tuple[str, str]]) -> Iterator[str]:
    arguments = (each.metavar for each in command.params if isinstance(each, TyperArgument))
    yield from (f"## mptj {command.name}", "")
    yield from (f"`mptj {command.name} {' '.join(arguments)}`", "", command.help, "")
    if options:
        yield from _table(("Option", "Meaning"), options)


def files() -> dict[str, str]:
    mptj = get_group(app)
    commands_by_option = defaultdict(list)
    for name, command in mptj.commands.items():
        for option in _options(command):
            commands_by_option[option].append(name)
    shared = {option: names for option, names in commands_by_option.items() if len(names) > 1}

    lines = ["<!-- Generated from cli/ by `make generate`. -->", "# Commands", "", mptj.help]
    lines += ["`mptj --version` shows the version, and `--help` explains any command.", ""]
    for command in mptj.commands.values():
        lines += _section(command, [each for each in _options(command) if each not in shared])
    lines += ["## Shared options", ""]
    rows = ((usage, ", ".join(names), meaning) for (usage, meaning), names in shared.items())
    lines += _table(("Option", "Commands", "Meaning"), rows)
    return {"docs/commands.md": "\n".join([*lines, _SETUP])}
