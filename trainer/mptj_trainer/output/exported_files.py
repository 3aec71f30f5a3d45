"""Which files in `model/` and `adapter/` an export wrote, so that the next replaces only those."""

import hashlib
import re
from collections.abc import Callable, Collection

from pydantic import Field

from mptj_trainer.output.drop_in.model_card import CARD_FILE
from mptj_trainer.output.fence import FOLDER, Fence
from mptj_trainer.output.run import MODEL, SET_ASIDE
from mptj_trainer.output.stored import Stored, read_record, write_record
from mptj_trainer.stores.folders import Folder

RECORD_FILE = f"{FOLDER}/exported.json"
_CARD = f"{MODEL}/{CARD_FILE}"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SAMPLES = 4
_SAMPLE_BYTES = 2**20


class ExportedFiles(Stored):
    signatures: dict[str, str] = Field(default_factory=dict)
    """By path in the output folder, in the order of writing. Each is "" until all are written."""


def make_room(fence: Fence, paths: Collection[str], warn: Callable[[str], None]) -> list[str]:
    """Delete the last export's unchanged files, and claim `paths` for the next export.

    Any other file stays, unless it has one of the paths or could be loaded as the weights: then
    it is set aside. Returns the paths to write, which lack the card if the user has written one.
    """
    output = fence.guarded
    last = read_record(ExportedFiles, output, RECORD_FILE) or ExportedFiles()
    for path, signature in reversed(last.signatures.items()):  # The config goes first.
        if not signature or _signature(output, path) == signature:
            output.remove(path)
    wanted = [path for path in paths if path != _CARD or not output.exists(_CARD)]
    weights = [f"{MODEL}/{name}" for name in (output / MODEL).names() if _WEIGHTS.fullmatch(name)]
    in_the_way = [path for path in dict.fromkeys([*wanted[::-1], *weights]) if output.exists(path)]
    aside = f"{SET_ASIDE}/{fence.mark.number}"
    for path in in_the_way:
        output.move(path, f"{aside}/{path}")
    if in_the_way:
        warn(
            f"The export is not known to have written these files as they were, so they are now "
            f"in {output.uri}/{aside}: {', '.join(in_the_way)}."
        )
    write_record(ExportedFiles(signatures=dict.fromkeys(wanted, "")), output, RECORD_FILE)
    return wanted


def seal(output: Folder, paths: Collection[str], tick: Callable[[], None]) -> None:
    """Record what a finished export's files hold."""
    signatures = {}
    for path in paths:
        if signature := _signature(output, path):  # A single file of weights has no index.
            signatures[path] = signature
        tick()
    write_record(ExportedFiles(signatures=signatures), output, RECORD_FILE)


def _signature(output: Folder, path: str) -> str | None:
    """A digest of a file's size and of evenly spread samples, which cover a small file whole."""
    try:
        size = output.size(path)
        last = max(size - _SAMPLE_BYTES, 0)
        digest = hashlib.sha256(str(size).encode())
        for start in sorted({last * sample // (_SAMPLES - 1) for sample in range(_SAMPLES)}):
            digest.update(output.read(path, start, min(start + _SAMPLE_BYTES, size)))
    except FileNotFoundError:
        return None
    return digest.hexdigest()[:32]
