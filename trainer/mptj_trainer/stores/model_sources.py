"""Where a pretrained model or tokenizer comes from: the Hugging Face Hub, a volume or a bucket."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from tqdm import tqdm

from mptj_api import uris
from mptj_api.errors import BadInputError
from mptj_trainer.stores import refusals
from mptj_trainer.stores.folders import Folder

_HUB_URI = re.compile(r"hf://(?P<repo>[^/@]+(/[^/@]+)?)(@(?P<revision>.+?))?/?")
_COMMIT = re.compile("[0-9a-f]{40}")
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    """Turn refusals into bad input. Other errors may pass, so they stay crashes and are retried."""
    try:
        with refusals.reading(uri):
            yield
    except hub_errors.RevisionNotFoundError as error:
        raise BadInputError(f"{uri} has no such revision. Name a branch, tag or commit.") from error
    except (hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is None or response.status_code not in (401, 403, 404):
            raise
        raise BadInputError(
            f"{uri} does not exist, or is private or gated (HTTP {response.status_code}). Check "
            "the name, and set HF_TOKEN from a Secret in spec.env to a token that has access."
        ) from error
    except hub_errors.HFValidationError as error:
        raise BadInputError(f"{uri} is not a valid name on the Hub: {error}") from error


def _hub_name(uri: str) -> tuple[str, str | None]:
    if not (match := _HUB_URI.fullmatch(uri)):
        raise BadInputError(f"{uri} should look like hf://owner/name or hf://owner/name@revision.")
    return match["repo"], match["revision"]


def pin_revision(uri: str | None) -> str | None:
    """The commit that a Hub URI stands for just now; None for anything else."""
    if not uri or uris.scheme(uri) != "hf":
        return None
    repo, revision = _hub_name(uri)
    if revision and _COMMIT.fullmatch(revision):
        return revision
    with _explained(uri):
        return huggingface_hub.model_info(repo, revision=revision).sha


def _ticking(tick: Callable[[], None]) -> Any:
    """A silent progress bar, which is the only news that the Hub client gives of a download."""

    class Ticking(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            tick()

    return Ticking


@dataclass(frozen=True)
class ModelSource:
    """A model's or a tokenizer's files, at a pinned revision."""

    uri: str
    revision: str | None = None

    def small_files(self, scratch: Path) -> Path:
        """A local folder with everything but the weights. Copies go beneath `scratch`."""
        if uris.scheme(self.uri) == "hf":
            return self._download([f"*{suffix}" for suffix in _SMALL_SUFFIXES], lambda: None)
        folder = Folder.at(self.uri)
        with _explained(self.uri):
            names = [name for name in folder.names() if name.endswith(_SMALL_SUFFIXES)]
        if not names:
            raise BadInputError(
                f"{self.uri} holds no model or tokenizer. Name a folder that save_pretrained "
                "wrote, or hf://owner/name."
            )
        if folder.local_path:
            return folder.local_path
        copy = Path(tempfile.mkdtemp(dir=scratch))
        for name in names:
            (copy / name).write_bytes(folder.read(name))
        return copy

    def weights(self, tick: Callable[[], None]) -> Folder:
        """The folder of the safetensors files. Only those from the Hub are copied here first."""
        if uris.scheme(self.uri) == "hf":
            return Folder.at(str(self._download(["model*.safetensors*"], tick)))
        return Folder.at(self.uri)

    def _download(self, patterns: list[str], tick: Callable[[], None]) -> Path:
        repo, named_revision = _hub_name(self.uri)
        with _explained(self.uri):
            folder = huggingface_hub.snapshot_download(
                repo,
                revision=self.revision or named_revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                tqdm_class=_ticking(tick),
            )
        return Path(folder)
