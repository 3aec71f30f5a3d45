"""Where a pretrained model or tokenizer comes from: the Hugging Face Hub, a volume or a bucket."""

import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from tqdm import tqdm

from mptj_api import uris
from mptj_api.errors import BadInputError
from mptj_trainer.stores import not_models, outages, refusals
from mptj_trainer.stores.folders import Folder

_HUB_URI = re.compile(r"hf://(?P<repo>[^/@]+(/[^/@]+)?)(@(?P<revision>.+?))?/?")
_COMMIT = re.compile("[0-9a-f]{40}")
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_SMALL_PATTERNS = [f"*{suffix}" for suffix in _SMALL_SUFFIXES]
_DOCUMENTS = ("*.md", "LICEN[CS]E*", "NOTICE*")
NAMED_TEMPLATES = "additional_chat_templates"
_WEIGHTS = "model*.safetensors*"
_LARGEST_COPY_BYTES = 2**27

# Most models have no named templates, and a missing file that matters gets an error of our own.
logging.getLogger("huggingface_hub._snapshot_download").addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    """Turn refusals into bad input. Other errors may pass."""
    try:
        with refusals.reading(uri):
            yield
    except hub_errors.OfflineModeIsEnabled as error:
        raise _offline(uri) from error
    except hub_errors.RevisionNotFoundError as error:
        raise BadInputError(f"{uri} has no such revision. Name a branch, tag or commit.") from error
    except (hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError) as error:
        if isinstance(error.__cause__, hub_errors.OfflineModeIsEnabled):
            raise _offline(uri) from error
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is None or response.status_code not in (401, 403, 404):
            raise
        raise BadInputError(
            f"{uri} does not exist, or is private or gated (HTTP {response.status_code}). Check "
            "the name, and set HF_TOKEN from a Secret in spec.env to a token that has access."
        ) from error
    except hub_errors.HFValidationError as error:
        raise BadInputError(f"{uri} is not a valid name on the Hub: {error}") from error


def _offline(uri: str) -> BadInputError:
    return BadInputError(
        f"{uri} needs the Hub, and HF_HUB_OFFLINE is set. Unset it, or name a commit, as in "
        "hf://owner/name@COMMIT, whose files are all in the cache at HF_HOME."
    )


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
        return outages.ask(uri, partial(huggingface_hub.model_info, repo, revision=revision)).sha


def _ticking(tick: Callable[[], None]) -> Any:
    """A silent progress bar, which is the only news that the Hub client gives of a download."""

    class Ticking(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            tick()

    return Ticking


def _read_if_small(folder: Folder, name: str, also: tuple[str, ...] = ()) -> bytes | None:
    """A model's folder may hold other things, such as data and broken links."""
    wanted = name.endswith(_SMALL_SUFFIXES) or any(fnmatch(name, pattern) for pattern in also)
    with suppress(FileNotFoundError, IsADirectoryError):
        if wanted and folder.size(name) <= _LARGEST_COPY_BYTES:
            return folder.read(name)
    return None


@dataclass(frozen=True)
class ModelSource:
    """A model's or a tokenizer's files, at a pinned revision."""

    uri: str
    revision: str | None = None
    has_worked: bool = False
    """The job has read from here before, so a missing or empty folder is storage that is away."""

    def small_files(self, scratch: Path) -> Path:
        """A local folder with everything but the weights. Copies go beneath `scratch`.

        A volume's files are copied too, as transformers takes one that it can't `stat` for absent.
        """
        if uris.scheme(self.uri) == "hf":
            return self._download(_SMALL_PATTERNS, lambda: None)
        folder = self._folder()
        with _explained(self.uri):
            names = folder.names()
        not_models.refuse_output(self.uri, names)
        if not any(name.endswith(_SMALL_SUFFIXES) for name in names):
            raise BadInputError(
                f"{self.uri} holds no model or tokenizer. Name a folder that save_pretrained "
                "wrote, or hf://owner/name."
            )
        copy = Path(tempfile.mkdtemp(dir=scratch))
        for name in names:
            with _explained(self.uri):
                content = _read_if_small(folder, name)
            if content is not None:
                (copy / name).write_bytes(content)
            elif folder.local_path:
                (copy / name).symlink_to(folder.local_path / name)
        return copy

    def model_files(self, scratch: Path) -> Path:
        """The small files of a source that is wanted for more than its tokenizer."""
        folder = self.small_files(scratch)
        not_models.refuse_adapter(self.uri, [path.name for path in folder.iterdir()])
        return folder

    def add_named_templates(self, copy: Path) -> None:
        """Add the folder of named chat templates, such as `tool_use`, to the `small_files`."""
        if uris.scheme(self.uri) == "hf":
            self._download([f"{NAMED_TEMPLATES}/*.jinja"], lambda: None)
        elif not (folder := Folder.at(self.uri) / NAMED_TEMPLATES).local_path:  # Or it is linked.
            with _explained(self.uri):
                found = {name: _read_if_small(folder, name) for name in folder.names()}
            for name, content in found.items():
                if content is not None:
                    (copy / NAMED_TEMPLATES).mkdir(exist_ok=True)
                    (copy / NAMED_TEMPLATES / name).write_bytes(content)

    @property
    def as_published(self) -> tuple[str, str | None]:
        """The name and revision by which transformers knows it. A bucket has only its URI."""
        if uris.scheme(self.uri) == "hf":
            repo, named_revision = _hub_name(self.uri)
            return repo, self.revision or named_revision
        return str(Folder.at(self.uri).local_path or uris.redact(self.uri)), None

    def side_files(self, warn: Callable[[str], None]) -> dict[str, bytes | None]:
        """The small files, with the model card and licence. All else in the folder is None."""
        lacking: dict[str, bytes | None] = {}
        if uris.scheme(self.uri) == "hf":
            cached = self._download(_SMALL_PATTERNS, lambda: None)
            folder = Folder.at(str(cached))
            lacking = dict.fromkeys(self._fetch_documents(cached, warn))
        else:
            folder = self._folder()
        with _explained(self.uri):
            files = {name: _read_if_small(folder, name, _DOCUMENTS) for name in folder.names()}
        if not files:
            raise BadInputError(f"{self.uri} is missing or empty. Put its files back.")
        return lacking | files

    def weights(self, tick: Callable[[], None]) -> Folder:
        """The folder of the safetensors files. Only those from the Hub are copied here first."""
        if uris.scheme(self.uri) != "hf":
            return self._folder()
        folder = self._download([_WEIGHTS], tick)
        if not any(folder.glob(_WEIGHTS)):  # If it can't ask, the client gives what is cached.
            with _explained(self.uri):
                outages.ask(self.uri, partial(huggingface_hub.model_info, self.as_published[0]))
            folder = self._download([_WEIGHTS], tick)
        return Folder.at(str(folder))

    def _folder(self) -> Folder:
        folder = Folder.at(self.uri)
        if not self.has_worked:
            return folder

        def look() -> None:
            if not folder.names():
                raise outages.StorageAwayError(
                    f"{uris.redact(self.uri)} is missing, emptied or unmounted, and this job has "
                    "read its model or tokenizer from there."
                )

        wait = partial(outages.patiently, look)
        wait()  # An empty listing is no error, so the guard would not be asked.
        return replace(folder, guard=wait)

    def _fetch_documents(self, cached: Path, warn: Callable[[str], None]) -> list[str]:
        """Fetch the card and the licence into `cached`, and return all the names on the Hub.

        The Hub is not waited for: a run may have trained from the cache alone.
        """
        repo, revision = self.as_published
        names: list[str] = []
        try:
            names = [each.path for each in huggingface_hub.list_repo_tree(repo, revision=revision)]
            for name in names:
                if any(fnmatch(name, pattern) for pattern in _DOCUMENTS):
                    huggingface_hub.hf_hub_download(repo, name, revision=revision)
        except Exception:  # No failure here is worth the trained model.
            # Once the Hub has listed its files, a cached card can't stand for a lost licence.
            if names or not any(any(cached.glob(pattern)) for pattern in _DOCUMENTS):
                warn(
                    f"The card and licence of {self.uri} could not be fetched, so the export "
                    "lacks the licence. Copy it in before you share the model."
                )
            return []
        return names

    def _download(self, patterns: list[str], tick: Callable[[], None]) -> Path:
        with _explained(self.uri):
            return outages.ask(self.uri, partial(self._snapshot, patterns, tick), timed=False)

    def _snapshot(self, patterns: list[str], tick: Callable[[], None]) -> Path:
        repo, revision = self.as_published
        folder = huggingface_hub.snapshot_download(
            repo,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=[
                "*/*/*" if "/" in patterns[0] else "*/*"
            ],  # A `*` matches folders too.
            tqdm_class=_ticking(tick),
        )
        return Path(str(folder))
