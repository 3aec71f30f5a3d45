"""The trained model as a folder that transformers and vLLM load."""

import copy
import json
import re
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from mptj_api.spec import compute_dtype
from mptj_trainer.data import stop_token_ids
from mptj_trainer.model.precision import DTYPES
from mptj_trainer.model.sharding import ShardedModel, local_tensor
from mptj_trainer.model.weights import INDEX_FILE, WEIGHTS_FILE
from mptj_trainer.output.fence import Fence
from mptj_trainer.output.run import MODEL
from mptj_trainer.ranks.world import World
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.tensor_files import write_tensors

MAX_FILE_BYTES = 2 * 2**30
"""A worker holds one file's tensors at a time. A block that is larger gets a file of its own."""
CONFIG_FILE = "config.json"


def export(
    sharded: ShardedModel,
    tokenizer: PreTrainedTokenizerBase,
    generation: GenerationConfig | None,
    world: World,
    fence: Fence,
) -> None:
    """All ranks call this, and each worker writes a file at a time, beside the others.

    The config is written last, so a folder that has one is whole.
    """
    folder, dtype = fence.output / MODEL, DTYPES[compute_dtype(sharded.mode)]
    if world.is_lead:
        fence.check()
        folder.remove(CONFIG_FILE)
        fence.output.remove(MODEL)
    groups = list(_files(sharded, dtype))
    files = dict(zip(_file_names(len(groups)), groups, strict=True))
    names, writers = list(files), range(0, world.size, world.local_size)  # Workers' first ranks.
    for first in range(0, len(names), len(writers)):
        turns = dict(zip(writers, names[first:], strict=False))
        world.meet()  # The last writes may take longer than any collective should wait.
        tensors: dict[str, torch.Tensor] = {}
        for writer, name in turns.items():
            tensors |= _gather(sharded, files[name], dtype, world, writer)
        world.meet()  # Nothing is written unless every rank came through the collectives.
        if world.rank in turns:
            if turns[world.rank] == names[-1]:
                tensors |= {name: buffer.cpu() for name, buffer in sharded.buffers().items()}
            tensors = revert_weight_conversion(sharded.model, tensors)  # The layout on the Hub.
            _write_weights(turns[world.rank], tensors, world, fence)
    world.meet()
    if world.is_lead:
        fence.check()
        if len(names) > 1:
            _write_index(folder, names, world)
        _write_descriptions(folder, sharded.model, tokenizer, generation, dtype)
    world.meet()


def _file_names(count: int) -> list[str]:
    if count == 1:
        return [WEIGHTS_FILE]
    return [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]


def _files(sharded: ShardedModel, dtype: torch.dtype) -> Iterator[list[str]]:
    """The parameters of each file. A block stays together, as transformers converts it whole."""
    names: list[str] = []
    size = 0
    for _, members in groupby(sharded.parameters, lambda name: re.sub(r"(\.\d+\.).*", r"\1", name)):
        block = list(members)
        block_size = sum(sharded.parameters[name].numel() for name in block) * dtype.itemsize
        if names and size + block_size > MAX_FILE_BYTES:
            yield names
            names, size = [], 0
        names += block
        size += block_size
    yield names


def _gather(
    sharded: ShardedModel, names: list[str], dtype: torch.dtype, world: World, writer: int
) -> dict[str, torch.Tensor]:
    """Whole tensors on the rank `writer`, and none on the others."""
    tensors = {}
    for name in names:
        parameter = cast(DTensor, sharded.parameters[name])
        whole = DTensor.from_local(
            local_tensor(parameter).to(world.device, dtype),
            parameter.device_mesh,
            parameter.placements,
            shape=parameter.shape,
            stride=parameter.stride(),
        ).full_tensor()
        if world.rank == writer:
            tensors[name] = whole.cpu()
        world.tick()
    return tensors


def _write_weights(name: str, tensors: dict[str, torch.Tensor], world: World, fence: Fence) -> None:
    sizes = {key: tensor.nbytes for key, tensor in tensors.items()}
    fence.check()
    with (fence.output / MODEL).create(name, sum(sizes.values())) as file:
        write_tensors(file, tensors, {"format": "pt"}, world.tick)
    world.store.set(f"{MODEL}/{name}", json.dumps(sizes))


def _write_index(folder: Folder, names: list[str], world: World) -> None:
    sizes = {name: json.loads(world.store.get(f"{MODEL}/{name}")) for name in names}
    index = {
        "metadata": {"total_size": sum(sum(each.values()) for each in sizes.values())},
        "weight_map": {key: name for name, each in sizes.items() for key in each},
    }
    folder.write(INDEX_FILE, json.dumps(index, indent=1).encode())


def _write_descriptions(
    folder: Folder,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    generation: GenerationConfig | None,
    dtype: torch.dtype,
) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    config.architectures = [type(model).__name__]
    generation = generation or GenerationConfig.from_model_config(config)
    known = generation.eos_token_id
    stops = [*stop_token_ids(tokenizer), *(known if isinstance(known, list) else [known])]
    generation.eos_token_id = [stop for stop in dict.fromkeys(stops) if stop is not None] or None
    if generation.pad_token_id is None:
        generation.pad_token_id = tokenizer.pad_token_id
    with tempfile.TemporaryDirectory() as scratch:
        if model._auto_class:
            custom_object_save(model, scratch, config=cast(Any, config))
        tokenizer.save_pretrained(scratch)
        # `save_pretrained` refuses some settings that published models have, and load well with.
        generation.to_json_file(Path(scratch, "generation_config.json"))
        config.save_pretrained(scratch)
        files = [path for path in Path(scratch).rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: path.name == CONFIG_FILE):
            folder.write(path.relative_to(scratch).as_posix(), path.read_bytes())
