"""The trained model as a folder that loads wherever its source did, and with LoRA its adapter."""

import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from mptj_api.spec import JobSpec, compute_dtype
from mptj_trainer.model.definition import Origin
from mptj_trainer.model.lora import Adapter
from mptj_trainer.model.precision import DTYPES
from mptj_trainer.model.source.build import ModelBuild
from mptj_trainer.model.source.parts import by_token
from mptj_trainer.model.source.vocabulary import token_tables
from mptj_trainer.output import exported_files
from mptj_trainer.output.drop_in import adapter_files, descriptions, tokenizer_files
from mptj_trainer.output.drop_in.adapter_files import AdapterFiles
from mptj_trainer.output.drop_in.inheritance import Inheritance, inherit
from mptj_trainer.output.fence import Fence
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.parallel.weights import INDEX_FILE, WEIGHTS_FILE
from mptj_trainer.ranks.world import World
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.run_folder import ADAPTER, MODEL
from mptj_trainer.stores.tensor_files import write_tensors

MAX_FILE_BYTES = 2 * 2**30
"""A worker holds one file's tensors at a time. A block that is larger gets a file of its own."""
CONFIG_FILE = "config.json"
ENOUGH_CHANGES = 2**18
"""A merge that changes fewer weights is stored in FP32, as its rounding would not average out.

The error in the gain falls with the root of this number, and is then about 3% on SmolLM2."""


@dataclass(frozen=True)
class Contents:
    """What goes into which file, whether the weights come from ranks or from a checkpoint."""

    inherited: Inheritance
    tokenizer: PreTrainedTokenizerBase
    generation: GenerationConfig | None
    shapes: Mapping[str, torch.Size]
    """The shapes of the parameters, the adapter's included."""
    dtype: torch.dtype
    in_fp32: frozenset[str]
    adapter: Adapter | None
    merges_into_fp32: bool = False

    @property
    def model(self) -> PreTrainedModel:
        """The model without LoRA."""
        return self.inherited.model

    @cached_property
    def files(self) -> dict[str, list[str]]:
        """The parameters and untrained tensors of each file of weights."""
        groups = list(self._groups())
        if (count := len(groups)) == 1:
            return {WEIGHTS_FILE: groups[0]}
        return {f"model-{n:05d}-of-{count:05d}.safetensors": g for n, g in enumerate(groups, 1)}

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.float32 if self.merges_into_fp32 else self.dtype

    def with_merge_dtype(self, count_changes: Callable[[list[str]], int]) -> "Contents":
        """Return contents whose merge keeps the adapter's gain. Most runs need few weights read.

        `count_changes` reads a weight and its pair by their names, and returns `changes` of them.
        """
        if self.adapter is None or self.dtype == torch.float32:
            return self
        total = 0
        for name in self.shapes:
            if len(pair := self.adapter.additions_to(name)) == 2:
                total += count_changes([name, *pair])
                if total >= ENOUGH_CHANGES:
                    return self
        return replace(self, merges_into_fp32=True)

    def changes(self, name: str, tensors: Mapping[str, Tensor]) -> int:
        """Return how many values of a weight a merge in the compute dtype changes."""
        assert self.adapter is not None
        merged = self.adapter.merged(name, tensors[name], tensors.__getitem__, self.dtype)
        return int(merged.ne(tensors[name]).count_nonzero())

    def dtype_of(self, name: str) -> torch.dtype:
        """Return the dtype that a parameter is read in, before any merge."""
        exact = name in self.in_fp32 or (self.adapter and name in self.adapter.additions)
        return torch.float32 if exact else self.dtype

    def needed_for(self, file: str) -> list[str]:
        """The parameters that a file is made of."""
        own = [name for name in self.files[file] if name not in self.inherited.untrained]
        return own + [
            each for name in own if self.adapter for each in self.adapter.additions_to(name)
        ]

    def as_stored(
        self,
        file: str,
        needed: dict[str, Tensor],
        buffers: Callable[[], dict[str, Tensor]],
        tick: Callable[[], None],
    ) -> dict[str, Tensor]:
        """A file's tensors. `needed` is changed in place, so that no weight is held twice."""
        if adapter := self.adapter:
            additions = {name: needed.pop(name) for name in adapter.additions & needed.keys()}
            for name in needed:
                dtype = self._stored_dtype_of(name)
                needed[name] = adapter.merged(name, needed[name], additions.__getitem__, dtype)
                tick()
        if file == list(self.files)[-1]:
            needed |= {name: buffer.cpu() for name, buffer in buffers().items()}
        return self.inherited.as_stored(needed, self.files[file], tick)

    def descriptions(self) -> dict[str, bytes]:
        """Return all files but the weights and their index, with the config last."""
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            for side_file, content in self.inherited.side_files.items():
                (scratch / side_file).write_bytes(content)
            tokenizer_files.write(scratch, self.tokenizer)
            descriptions.write_generation(
                scratch, self.generation, self.model.config, self.tokenizer
            )
            descriptions.write_config(scratch, self.model, self.inherited.config, self.stored_dtype)
            tokenizer_files.keep_from_rebuilding(scratch, self.tokenizer)
            return descriptions.files_in(scratch, last=CONFIG_FILE)

    def of_the_adapter(self, origin: Origin, build: ModelBuild) -> AdapterFiles | None:
        if self.adapter is None:
            return None
        saved = origin.saved_config().get_text_config()
        needed = self.adapter.trained | (by_token(self.model) if self.adapter.markers else set())
        if self.model.config.get_text_config().vocab_size > saved.vocab_size:
            needed |= token_tables(self.model) & self.shapes.keys()  # Or new rows would be random.
        parameters = {
            name: torch.empty(self.shapes[name], dtype=self.dtype_of(name), device="meta")
            for name in sorted(needed)
        }
        return AdapterFiles(self.adapter, parameters, self.tokenizer, origin, build)

    def _stored_dtype_of(self, name: str) -> torch.dtype:
        return torch.promote_types(self.dtype_of(name), self.stored_dtype)

    def _groups(self) -> Iterator[list[str]]:
        """Group tensors into files. A block stays together, as transformers converts it whole."""
        names = [name for name, _ in self.model.named_parameters()]
        sizes = {
            name: self.shapes[name].numel() * self._stored_dtype_of(name).itemsize for name in names
        }
        blocks = groupby(names, lambda name: re.sub(r"(\.\d+\.).*", r"\1", name))
        untrained = self.inherited.untrained
        groups = [*(list(members) for _, members in blocks), *([key] for key in untrained)]
        return in_files(groups, sizes | untrained)


def export(
    sharded: ShardedModel,
    tokenizer: PreTrainedTokenizerBase,
    world: World,
    fence: Fence,
    origin: Origin,
    build: ModelBuild,
) -> None:
    """Write the model. All ranks call this, and the workers write files side by side.

    The model's config is written last, so where there is one, the model and the adapter are whole.
    """
    contents = Contents(
        inherited=inherit(sharded.plain, tokenizer, world, origin, build),
        tokenizer=tokenizer,
        generation=origin.generation_config(),
        shapes=sharded.shapes,
        dtype=DTYPES[compute_dtype(sharded.mode)],
        in_fp32=sharded.in_fp32,
        adapter=sharded.adapter,
    )
    contents = contents.with_merge_dtype(partial(_count_changes, sharded, contents, world))
    adapter = contents.of_the_adapter(origin, build)
    for note in loading_notes(contents, adapter):
        world.note(note)
    if world.is_lead:
        described = contents.descriptions()
        in_model = dict.fromkeys([*contents.files, INDEX_FILE]) | described
        files = adapter.paths if adapter else {}
        files |= {f"{MODEL}/{name}": content for name, content in in_model.items()}
        paths = exported_files.make_room(fence, files, contents.inherited.left_out, world.warn)
    if adapter:
        _export_adapter(adapter, sharded, contents, world, fence)
    names, writers = list(contents.files), range(0, world.size, world.local_size)
    for first in range(0, len(names), len(writers)):
        turns = dict(zip(writers, names[first:], strict=False))  # Of the workers' first ranks.
        world.meet()  # The last writes may take longer than any collective should wait.
        tensors: dict[str, Tensor] = {}
        for writer, name in turns.items():
            tensors |= _gather(sharded, contents, contents.needed_for(name), world, writer)
        world.meet()  # Nothing is written unless every rank came through the collectives.
        if name := turns.get(world.rank, ""):
            tensors = contents.as_stored(name, tensors, sharded.buffers, world.tick)
            _write_weights(name, tensors, world, fence)
    world.meet()
    if world.is_lead:
        fence.guarded.discard_unfinished(f"{MODEL}/")
        sizes = {name: json.loads(world.store.get(f"{MODEL}/{name}")) for name in names}
        for name, content in (index_of(sizes) | described).items():
            if (path := f"{MODEL}/{name}") in paths:
                fence.guarded.write(path, content)
        exported_files.seal(fence.guarded, paths, world.tick)
    world.meet()


def loading_notes(contents: Contents, adapter: AdapterFiles | None) -> Iterator[str]:
    """Yield a line for each way in which an export must be loaded otherwise than usual."""
    if contents.merges_into_fp32:
        yield (
            "The merged model is in FP32, as rounding would lose much of so small an adaptation. "
            f"Serve it in FP32, or serve {ADAPTER}/."
        )
    if adapter and adapter.how_to_load:
        yield f"The adapter needs the run's model.config. {adapter.how_to_load}."
    if adapter and (stops := adapter.new_stops):
        yield (
            f"PEFT generates with the base's settings, which don't stop at {', '.join(stops)}. "
            f"With {ADAPTER}/, give `generate` that folder's generation_config.json."
        )


def is_exported(output: Folder, spec: JobSpec) -> bool:
    """Whether a run's output folder holds all that `export` writes."""
    has_adapter = not spec.model.lora or (output / ADAPTER).exists(adapter_files.CONFIG_FILE)
    return has_adapter and (output / MODEL).exists(CONFIG_FILE)


def in_files(groups: Iterable[list[str]], sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Join groups of tensors for as long as a file has room for them."""
    names: list[str] = []
    size = 0
    for group in groups:
        group_size = sum(sizes[name] for name in group)
        if names and size + group_size > MAX_FILE_BYTES:
            yield names
            names, size = [], 0
        names += group
        size += group_size
    yield names


def write_weights(
    folder: Folder, name: str, tensors: dict[str, Tensor], tick: Callable[[], None]
) -> dict[str, int]:
    """Write one file of weights, and return the tensors' sizes for the index."""
    sizes = {key: tensor.nbytes for key, tensor in tensors.items()}
    size = sum(sizes.values())
    folder.stream(name, lambda file: write_tensors(file, tensors, {"format": "pt"}, tick), size)
    return sizes


def index_of(sizes: Mapping[str, Mapping[str, int]]) -> dict[str, bytes]:
    """The index of some files of weights, by its name. A single file has none."""
    index = {
        "metadata": {"total_size": sum(sum(each.values()) for each in sizes.values())},
        "weight_map": {key: name for name, each in sizes.items() for key in each},
    }
    return {INDEX_FILE: json.dumps(index, indent=1).encode()} if len(sizes) > 1 else {}


def _export_adapter(
    adapter: AdapterFiles, sharded: ShardedModel, contents: Contents, world: World, fence: Fence
) -> None:
    """Write the adapter. PEFT reads one file, so the lead gathers all of it."""
    world.meet()
    tensors = _gather(sharded, contents, list(adapter.parameters), world, 0)
    world.meet()
    if world.is_lead:
        adapter.write(fence.guarded / ADAPTER, partial(map, tensors.__getitem__), world.tick)


def _count_changes(
    sharded: ShardedModel, contents: Contents, world: World, names: list[str]
) -> int:
    world.meet()
    tensors = _gather(sharded, contents, names, world, 0)
    return world.from_lead(int, partial(contents.changes, names[0], tensors))


def _gather(
    sharded: ShardedModel, contents: Contents, names: list[str], world: World, writer: int
) -> dict[str, Tensor]:
    """Return whole parameters on the rank `writer`, and nothing on the other ranks."""
    tensors = {}
    for name in names:
        whole = sharded.whole(name, contents.dtype_of(name))
        if world.rank == writer:
            tensors[name] = whole.cpu()
        world.tick()
    return tensors


def _write_weights(name: str, tensors: dict[str, Tensor], world: World, fence: Fence) -> None:
    sizes = write_weights(fence.guarded / MODEL, name, tensors, world.tick)
    world.store.set(f"{MODEL}/{name}", json.dumps(sizes))
