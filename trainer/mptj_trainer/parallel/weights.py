"""A run's first weights, new or pretrained. Each rank makes or reads its own shard alone."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from transformers import PreTrainedModel

from mptj_api.errors import BadInputError
from mptj_trainer.data.files.signatures import Signer
from mptj_trainer.model.source.layout import Conversion, WeightLayout
from mptj_trainer.model.source.vocabulary import token_tables
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.merged_reads import READ_BYTES, TensorRange, read_pieces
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
_SAMPLED_TENSORS = 1024
_SAMPLED_VALUES = 2048


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


def initialize(sharded: ShardedModel, seed: int, tick: Callable[[], None]) -> None:
    """Initialize as Llama does, with a seed for each band of rows so that sharding can't matter."""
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


def initialize_pairs(sharded: ShardedModel, seed: int) -> None:
    """Initialize LoRA's pairs as PEFT does, and its markers' rows as zeros.

    Each is made whole, so that sharding can't matter.
    """
    weights = sharded.weights()
    for name in sharded.adapter.additions if sharded.adapter else ():
        whole = torch.zeros(weights[name].shape)
        if ".lora_A." in name:
            generator = torch.Generator().manual_seed(seed_from(seed, name))
            torch.nn.init.kaiming_uniform_(whole, a=math.sqrt(5), generator=generator)
        weights[name].fill(0, whole.view(-1))


class Pretrained:
    """The safetensors files of a saved model."""

    def __init__(self, folder: Folder, uri: str) -> None:
        self._folder, self._uri = folder, uri
        with self._reading():
            files = [TensorFile(folder, name) for name in self._file_names()]
        self._stored = {key: file for file in files for key in file}

    def layout(self, model: PreTrainedModel) -> WeightLayout:
        return WeightLayout(model, self._stored)

    def tensor(self, key: str, rows: range | None = None) -> torch.Tensor:
        with self._reading():
            return self._stored[key].read(key, rows)

    def row_count(self, key: str) -> int:
        return self._shape(key)[0]

    def mean_row(self, key: str, tick: Callable[[], None]) -> torch.Tensor:
        sums = [band.double().sum(0) for band in self._bands(key, tick)]
        return torch.stack(sums).sum(0) / self.row_count(key)

    def size(self, key: str) -> int | None:
        """Return a tensor's bytes, or None for a quantized tensor, which can't be read."""
        try:
            return math.prod(self._shape(key)) * self._stored[key].dtype(key).itemsize
        except UnreadableFileError:
            return None

    def identity(self) -> str:
        """Return a digest of the tensors' names, their shapes, and values from their middles."""
        keys = sorted(key for key in self._stored if self.size(key))
        digest = hashlib.sha256(repr([(key, self._shape(key)) for key in keys]).encode())

        def sample(key: str) -> bytes | memoryview:
            values = range(math.prod(self._shape(key)))
            span = self._stored[key].span(key, values[len(values) // 2 :][:_SAMPLED_VALUES])
            return self._stored[key].read_bytes(span.start, span.stop)

        with self._reading(), ThreadPoolExecutor(READERS) as pool:
            for values in pool.map(sample, keys[:: len(keys) // _SAMPLED_TENSORS + 1]):
                digest.update(values)
        return digest.hexdigest()

    def signature(self, signer: Signer, tick: Callable[[], None]) -> str:
        """Return the sum of all tensors' hashes, which is the same in any split into files."""
        keys: dict[str, list[str]] = {}
        for key, file in self._stored.items():
            keys.setdefault(file.name, []).append(key)

        def hash_file(name: str) -> str:
            with self._reading(), ThreadPoolExecutor(READERS) as pool:
                return hex(sum(pool.map(partial(self._hash, tick=tick), keys[name])))

        def sign(name: str) -> int:
            with self._reading():  # Unlike the signer, the folder waits for a volume that is away.
                self._folder.size(name)
            return int(
                signer.sign_with(lambda _: hash_file(name), f"{self._folder.uri}/{name}"), 16
            )

        return hex(sum(map(sign, keys)))

    def check_is(self, identity: str | None) -> None:
        if identity not in (None, self.identity()):
            raise another_base(self._uri)

    def has_own_head(self, model: PreTrainedModel, tick: Callable[[], None]) -> bool:
        """Whether the files hold different values for tied weights, such as head and embedding."""
        tied = (keys for keys in self.layout(model).direct.values() if len(keys) > 1)
        return any(self._differ([keys[0], key], tick) for keys in tied for key in keys[1:])

    def _hash(self, key: str, tick: Callable[[], None]) -> int:
        file, digest = self._stored[key], hashlib.sha256(repr((key, self._shape(key))).encode())
        span = file.span(key, range(math.prod(self._shape(key)))) if self.size(key) else range(0)
        for start in span[::READ_BYTES]:
            digest.update(file.read_bytes(start, min(start + READ_BYTES, span.stop)))
            tick()
        return int.from_bytes(digest.digest()[:16], "little")

    def _differ(self, keys: list[str], tick: Callable[[], None]) -> bool:
        if self._shape(keys[0]) != self._shape(keys[-1]):
            return True
        bands = zip(self._bands(keys[0], tick), self._bands(keys[-1], tick), strict=True)
        return not all(torch.equal(one.float(), other.float()) for one, other in bands)

    def load(self, sharded: ShardedModel, tick: Callable[[], None]) -> None:
        """Fill this rank's shards, and its buffers."""
        model, layout = sharded.plain, self.layout(sharded.plain)
        added = sharded.adapter.additions if sharded.adapter else ()
        targets = {name: each for name, each in sharded.weights().items() if name not in added} | {
            name: Slice(torch.atleast_1d(each), range(len(torch.atleast_1d(each))), (*each.shape,))
            for name, each in sharded.buffers().items()
        }
        keys = {name: keys[0] for name, keys in layout.direct.items() if name in targets}
        shapes = {name: self._shape(key) for name, key in keys.items()}
        for conversion in layout.conversions.values():
            shapes |= self._converted_shapes(model, conversion)
        grown = {name for name in keys if _grew(shapes[name], targets[name])}
        grown = grown and grown & token_tables(model)
        self._check(shapes | {name: targets[name].shape for name in grown}, targets)
        held = {name: _values_held(shapes[name], targets[name]) for name in keys}
        pieces = (
            TensorRange(self._stored[key], key, held[name], targets[name])
            for name, key in keys.items()
        )
        with self._reading():
            read_pieces(pieces, lambda *_: tick())
        for name in grown:
            self._fill_new_rows(keys[name], targets[name], tick)
        for conversion in layout.conversions.values():
            self._convert(model, conversion, targets, tick)

    def _check(self, shapes: dict[str, tuple[int, ...]], targets: dict[str, Slice]) -> None:
        if missing := sorted(targets.keys() - shapes.keys()):
            raise BadInputError(
                f"{self._uri} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
                "Check that its files are complete, and that model.config adds no layers."
            )
        for name, target in targets.items():
            if shapes[name] != target.shape:
                raise BadInputError(
                    f"{name} has the shape {shapes[name]} in {self._uri}, and {target.shape} by "
                    "its config. model.config can't change the sizes of pretrained weights, and "
                    "model.addTokens only their rows."
                )

    def _converted_shapes(
        self, model: PreTrainedModel, conversion: Conversion
    ) -> dict[str, tuple[int, ...]]:
        try:
            made = conversion.apply(model, lambda key: torch.empty(self._shape(key), device="meta"))
        except (RuntimeError, ValueError) as error:
            raise BadInputError(
                f"The tensors in {self._uri} don't add up to {conversion.name}: {error!s:.200}. "
                "Check that its files are complete."
            ) from error
        return {name: (*tensor.shape,) for name, tensor in made.items()}

    def _convert(
        self,
        model: PreTrainedModel,
        conversion: Conversion,
        targets: dict[str, Slice],
        tick: Callable[[], None],
    ) -> None:
        """Load converted tensors: a rank's own rows of stacked experts, and others whole."""

        def fill(row: int | None) -> None:
            for name, made in conversion.apply(model, self.tensor, row).items():
                targets[name].fill(made.numel() * (row or 0), made.reshape(-1))
            tick()

        if not conversion.stacks:
            fill(None)
            return
        stack = targets[conversion.name]
        at_once = READERS * READ_BYTES // (4 * math.prod(stack.shape[1:]))
        with ThreadPoolExecutor(min(max(at_once, 1), READERS)) as pool:
            list(pool.map(fill, stack.rows))

    def _fill_new_rows(self, key: str, target: Slice, tick: Callable[[], None]) -> None:
        """Fill new tokens' rows with the old rows' mean, which disturbs predictions little.

        A table of integers, such as each token's experts, has no mean, and repeats its first rows.
        """
        old = self._shape(key)[0]
        if not (new := overlap(target.rows, range(old, target.shape[0]))):
            return
        if not target.local.is_floating_point():
            target.part(new).copy_(self.tensor(key)[[row % old for row in new]])
        else:
            target.part(new).copy_(self.mean_row(key, tick))

    def _bands(self, key: str, tick: Callable[[], None]) -> Iterator[torch.Tensor]:
        """Yield a tensor a few rows at a time."""
        count, *row = self._shape(key)
        rows, each = range(count), max(READ_BYTES // (4 * math.prod(row)), 1)
        for start in rows[::each]:
            with self._reading():
                band = self._stored[key].read(key, rows[start : start + each])
            tick()
            yield band

    def _shape(self, key: str) -> tuple[int, ...]:
        return self._stored[key].shape(key) or ()

    def _file_names(self) -> list[str]:
        if self._folder.exists(WEIGHTS_FILE):
            return [WEIGHTS_FILE]
        if self._folder.exists(INDEX_FILE):
            return sorted(set(json.loads(self._folder.read(INDEX_FILE))["weight_map"].values()))
        raise BadInputError(
            f"{self._uri} has no {WEIGHTS_FILE} and no {INDEX_FILE}. Pickled weights are not read, "
            "as they can run code: load the model yourself, and write it with save_pretrained."
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, UnreadableFileError) as error:
            raise BadInputError(
                f"The weights in {self._uri} can't be read: {error}. Copy them again."
            ) from error


def another_base(uri: str) -> BadInputError:
    return BadInputError(
        f"The weights in {uri} are not those that this adapter was trained on. Put those back or, "
        "to train on these, begin another run."
    )


def _grew(stored: tuple[int, ...], target: Slice) -> bool:
    return stored[1:] == target.shape[1:] and stored[:1] < target.shape[:1]


def _values_held(stored: tuple[int, ...], target: Slice) -> range:
    return overlap(target.values_in(target.rows), range(math.prod(stored)))
