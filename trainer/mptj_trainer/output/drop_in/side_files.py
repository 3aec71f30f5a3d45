"""Which of a source's small files belong to a model. Its folder may also hold private ones."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

_OF_A_TOKENIZER = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|(tokenizer|spiece|sentencepiece\.bpe)\.model"
)
_OF_A_MODEL = re.compile(
    r"(generation_|(video_)?(pre)?processor_|audio_tokenizer_)?config\.json"
    r"|(LICEN[CS]E|NOTICE|USE_POLICY)([-_][-\w]+)?(\.md|\.txt)?"
)
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(\w*)\s+import\s+([\w, ]*)", re.MULTILINE)

Files = Mapping[str, bytes | None]
"""A folder's files by name. The content is None where a file is large, or of an unknown kind."""


def of_a_tokenizer(files: Files, vocabularies: Collection[str]) -> dict[str, bytes]:
    """`vocabularies` are the names of the files that the tokenizer's class reads."""
    names = [name for name in files if _OF_A_TOKENIZER.fullmatch(name) or name in vocabularies]
    return _with_code(files, names)


def of_a_model(files: Files) -> dict[str, bytes]:
    """The configs and the licence."""
    return _with_code(files, [name for name in files if _OF_A_MODEL.fullmatch(name)])


def _with_code(files: Files, names: list[str]) -> dict[str, bytes]:
    """These files, the modules that their `auto_map` names, and the modules that those import."""
    found: dict[str, bytes] = {}
    while names:
        if (name := names.pop()) not in found and (content := files.get(name)) is not None:
            found[name] = content
            names += (f"{module}.py" for module in _modules_named(name, content))
    return found


def _modules_named(name: str, content: bytes) -> Iterator[str]:
    if name.endswith(".py"):
        for module, imported in _RELATIVE_IMPORT.findall(content):
            yield from (module or imported).decode().replace(",", " ").split()
    elif name.endswith("config.json"):
        with suppress(AttributeError, ValueError):
            classes = json.dumps(json.loads(content).get("auto_map"))
            yield from re.findall(r"(\w+)\.\w+\"", classes)
