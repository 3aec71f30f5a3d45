"""A run's first weights, new or pretrained. Each rank makes or reads its own shard alone."""

import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from mptj_api.errors import BadInputError
from mptj_trainer.model.sharding import ShardedModel
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.merged_reads import TensorRange, read_pieces
from mptj_trainer.stores.tensor_files import (
    READERS,
    Slice,
    TensorFile,
    UnreadableFileError,
    overlap,
)

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_ROWS_PER_SEED = 128


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


def initialize(sharded: ShardedModel, seed: int, tick: Callable[[], None]) -> None:
    """Llama's initialisation, with a seed for each band of rows, so sharding can't change it."""
    deviation = sharded.model.config.initializer_range

    def fill(name: str, weight: Slice) -> None:
        if len(weight.shape) == 1:
            weight.local.fill_(0 if name.endswith("bias") else 1)
            return
        generator = torch.Generator()
        first = weight.rows.start - weight.rows.start % _ROWS_PER_SEED
        for start in range(first, weight.rows.stop, _ROWS_PER_SEED):
            generator.manual_seed(seed_from(seed, name, start))
            band = torch.empty(_ROWS_PER_SEED, *weight.shape[1:])
            band.normal_(0, deviation, generator=generator)
            rows = overlap(weight.rows, range(start, start + _ROWS_PER_SEED))
            weight.part(rows).copy_(band[rows.start - start :][: len(rows)])
        tick()

    weights = sharded.weights()
    with ThreadPoolExecutor(READERS) as pool:  # A generator uses one core, and frees the GIL.
        list(pool.map(fill, weights, weights.values()))


class Pretrained:
    """The safetensors files of a saved model."""

    def __init__(self, folder: Folder, uri: str) -> None:
        self._folder, self._uri = folder, uri
        try:
            files = [TensorFile(folder, name) for name in self._file_names()]
        except (FileNotFoundError, UnreadableFileError) as error:
            raise self._unreadable(error) from error
        self._stored = {key: file for file in files for key in file}

    def keys_for(self, sharded: ShardedModel) -> dict[str, str] | None:
        """Each tensor's key in the files, or None if they are laid out in another way."""
        prefix = f"{sharded.model.base_model_prefix}."
        aliases: dict[int, list[str]] = {}
        for name, parameter in sharded.model.named_parameters(remove_duplicate=False):
            aliases.setdefault(id(parameter), []).append(name)
        keys = {}
        for names in (*aliases.values(), *([name] for name in sharded.buffers())):
            forms = (key for name in names for key in (name, name.removeprefix(prefix)))
            if (key := next((key for key in forms if key in self._stored), None)) is None:
                return None
            keys[names[0]] = key
        return keys

    def read(self, sharded: ShardedModel, keys: dict[str, str], tick: Callable[[], None]) -> None:
        def piece_for(name: str, weight: Slice) -> TensorRange:
            file = self._stored[keys[name]]
            if (shape := file.shape(keys[name])) != weight.shape:
                raise BadInputError(
                    f"{name} has the shape {shape} in {self._uri}, and {weight.shape} by its "
                    "config. model.config can't change the sizes of pretrained weights."
                )
            return TensorRange(file, keys[name], weight.values_in(weight.rows), weight)

        weights = sharded.weights()
        try:
            read_pieces(map(piece_for, weights, weights.values()), lambda *_: tick())
            for name, buffer in sharded.buffers().items():
                buffer.copy_(self._stored[keys[name]].read(keys[name]))
        except UnreadableFileError as error:
            raise self._unreadable(error) from error

    def convert(self, sharded: ShardedModel, *, trust_remote_code: bool) -> None:
        """Let transformers rename and fuse the tensors, which takes them all in host memory."""
        if self._folder.local_path is None:
            raise BadInputError(
                f"transformers must convert the weights in {self._uri} as it loads them, which it "
                "can't do from a bucket. Copy the folder to a volume."
            )
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            self._folder.local_path,
            config=sharded.model.config,
            dtype="auto",
            output_loading_info=True,
            trust_remote_code=trust_remote_code,
        )
        whole, found = loaded
        if missing := sorted(found["missing_keys"]):
            raise BadInputError(
                f"{self._uri} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
                "Check that its files are complete, and that model.config adds no layers."
            )
        tensors = whole.state_dict()
        for name, weight in sharded.weights().items():
            weight.local.copy_(tensors[name][weight.rows.start : weight.rows.stop])
        for name, buffer in sharded.buffers().items():
            buffer.copy_(tensors[name])

    def _file_names(self) -> list[str]:
        if self._folder.exists(WEIGHTS_FILE):
            return [WEIGHTS_FILE]
        if self._folder.exists(INDEX_FILE):
            return sorted(set(json.loads(self._folder.read(INDEX_FILE))["weight_map"].values()))
        raise BadInputError(
            f"{self._uri} has no {WEIGHTS_FILE} and no {INDEX_FILE}. Pickled weights are not read, "
            "as they can run code: load the model yourself, and write it with save_pretrained."
        )

    def _unreadable(self, error: Exception) -> BadInputError:
        return BadInputError(f"The weights in {self._uri} can't be read: {error}. Copy them again.")
