"""Refusing a job whose model or data lies where its own run would write."""

from collections.abc import Iterator

from mptj_api import uris
from mptj_api.errors import BadInputError
from mptj_api.spec import JobSpec
from mptj_api.spec.presets import BYTE_TOKENIZER
from mptj_trainer.output.sinks import history_files
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.run_folder import ADAPTER, CHECKPOINTS, MODEL

_REPLACED = (MODEL, ADAPTER, CHECKPOINTS, history_files.FILE)


def refuse_inputs_in_output(spec: JobSpec) -> None:
    output = Folder.at(spec.output.uri)
    for field, uri in _inputs(spec):
        # A URI of another kind lies elsewhere, and its client need not be made.
        if _bucket_kind(uri) != _bucket_kind(spec.output.uri):
            continue
        source = Folder.at(uri)
        if field == "model.uri" and source.contains(output) and output.contains(source):
            raise _refusal(field, uri, "is the output folder")
        for name in _REPLACED:
            if (output / name).contains(source):
                raise _refusal(field, uri, f"lies where the run writes its own {name}")


def _inputs(spec: JobSpec) -> Iterator[tuple[str, str]]:
    if spec.model.uri:
        yield "model.uri", spec.model.uri
    if spec.model.tokenizer and spec.model.tokenizer != BYTE_TOKENIZER:
        yield "model.tokenizer", spec.model.tokenizer
    yield from (("data.train", source.uri) for source in spec.data.train)
    yield from (("data.eval", source.uri) for source in spec.data.eval)


def _bucket_kind(uri: str) -> str:
    """Empty for a disk."""
    return "" if uris.split_claim(uri) else uris.scheme(uri)


def _refusal(field: str, uri: str, problem: str) -> BadInputError:
    return BadInputError(f"{field}, {uris.redact(uri)}, {problem}. Use another output.uri.")
