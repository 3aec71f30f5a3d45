"""Jobs for the null GPU, and their data."""

import json
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.hollow_model import write_hollow
from mptj_api.spec import JobSpec, ModelSpec
from mptj_api.spec.loading import load_manifests
from mptj_api.spec.presets import preset_config
from scripts.generate import ROOT
from tests.trainer.harness import merged

_QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "head_dim": 128,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
MIXTURES = {
    "qwen3-30b-a3b": _QWEN3_MOE
    | {"num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32}
    | {"moe_intermediate_size": 768},
    "qwen3-235b-a22b": _QWEN3_MOE
    | {"num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64}
    | {"moe_intermediate_size": 1536},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}


def write_chats(path):
    """Short ones, so that many share a row."""
    turns = (
        [{"role": "user", "content": f"{n} squared?"}, {"role": "assistant", "content": f"{n * n}"}]
        for n in range(8000)
    )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in turns))
    return [{"uri": str(path)}]


def write_texts(path, *, held_out=False):
    texts = list(topics.values())
    if held_out:  # As long as the training texts, and equal to none.
        texts = [text.replace("e", "a", 1) for text in reversed(texts)]
    pq.write_table(pa.table({"text": texts}), path)
    return [{"uri": str(path)}]


@cache
def _scratch():
    """A folder that lasts as long as this process."""
    return TemporaryDirectory(prefix="mptj-null-gpu-")


@cache
def _shared_data(*, packed):
    """One file and one token cache for all jobs, since each would take seconds to tokenize."""
    folder = Path(_scratch().name)
    rows = write_chats(folder / "a.jsonl") if packed else write_texts(folder / "a.parquet")
    return {"train": rows, "cacheUri": str(folder / "cache")}


def llama(folder, preset, ranks, mode="bf16", *, packed=False, **changes):
    """Rows of 4,096 tokens, 16 for each rank, and the defaults."""
    fields = {
        "workers": max(ranks // 8, 1),
        "gpusPerWorker": min(ranks, 8),
        "model": {"preset": preset},
        "data": _shared_data(packed=packed) | {"sequenceLength": 4096},
        "training": {"steps": 100, "globalBatchSize": 16 * ranks, "learningRate": 1e-4},
        "precision": {"mode": mode},
        "output": {"uri": str(folder / "output")},
    }
    return JobSpec.model_validate(merged(fields, changes))


def with_lora(spec, folder, **lora):
    """Its preset as a pretrained model."""
    config = preset_config(spec.model.preset, spec.model.config)
    del config["model_type"]
    base = write_hollow(folder / "base", config | {"max_position_embeddings": 8192})
    return spec.but(model=ModelSpec.model_validate(base | {"lora": lora}))


def example(name, folder, **changes):
    """One of examples/, with files here for its bucket or claim, and a preset for gated weights."""
    here = {"output": {"uri": str(folder / "output")}}
    if name == "pretrain-h100":
        train = write_texts(folder / "train.parquet")
        held_out = write_texts(folder / "eval.parquet", held_out=True)
        here["data"] = {"train": train, "eval": held_out, "cacheUri": None}
    else:
        here["data"] = _shared_data(packed=True)
        here["model"] = {"uri": None, "preset": "8b"}
    if name == "mixture-of-experts":
        here["model"] = write_hollow(folder / "base", MIXTURES["qwen3-30b-a3b"])
    (job,) = load_manifests(ROOT / f"examples/{name}.yaml")
    fields = merged(merged(job.spec.to_dict(), here), changes)
    lora = fields["model"].pop("lora", None)
    spec = JobSpec.model_validate(fields)
    return with_lora(spec, folder, **lora) if lora else spec


def long_rows(folder, length, rows, preset="8b", ranks=8, **changes):
    """Rows of any length, from a file of tokens that is one hole."""
    with (tokens := folder / "tokens.bin").open("wb") as file:
        file.truncate(2 * 4 * rows * (length + 1))
    data = {"train": [{"uri": str(tokens)}], "sequenceLength": length, "tokenDtype": "uint16"}
    fields = {"data": data, "training": {"globalBatchSize": rows}}
    return llama(folder, preset, ranks, **merged(fields, changes))


def mixture(folder, name, ranks, config=(), **changes):
    """One of `MIXTURES` at its real size, with no weights."""
    model = write_hollow(folder / "base", MIXTURES[name] | dict(config))
    return llama(folder, None, ranks, model=model, **changes)
