"""A pretrained model of any size that takes no disk and no download."""

from pathlib import Path
from typing import Any

from mptj_api.spec.presets import BYTE_TOKENIZER
from tests.trainer.plants import around, plant


def write_hollow(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Its weights are a hole in a file, which reads as zeros. Returns a job's `model`."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from mptj_trainer.stores.tensor_files import encode_header

    with torch.device("meta"):
        made = AutoConfig.for_model(**{"model_type": "llama"} | config)
        model = AutoModelForCausalLM.from_config(made, dtype=torch.bfloat16)
    model.config.save_pretrained(folder)
    tensors = dict(model.named_parameters())
    with (folder / "model.safetensors").open("wb") as file:
        size = file.write(encode_header(tensors, {}))
        file.truncate(size + sum(tensor.nbytes for tensor in tensors.values()))
    return {"uri": str(folder), "tokenizer": BYTE_TOKENIZER}


@plant
def random_in_place_of_hollow() -> None:
    """A GPU multiplies zeros faster than real weights, as they draw less power."""

    def load(_original: Any, _pretrained: Any, sharded: Any, _tick: Any) -> None:
        for weight in sharded.weights().values():
            weight.local.normal_(0, 0.02) if len(weight.shape) > 1 else weight.local.fill_(1)

    around("mptj_trainer.parallel.weights:Pretrained.load", load)
    around("mptj_trainer.parallel.weights:Pretrained._hash", lambda *_, **__: 0)
