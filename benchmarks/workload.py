"""A model, a batch and an optimizer, described once for the trainer and for its peers."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchmarks.hollow_model import write_hollow
from mptj_api.spec import JobSpec, Mode, Strategy
from mptj_api.spec.presets import preset_config

LEARNING_RATE = 3e-4
BETAS = (0.9, 0.95)
WEIGHT_DECAY = 0.1
MAX_GRAD_NORM = 1.0
CHAT_TOKENS = 128
"""No unpacked chat has more."""
_PACKED_CHATS_A_ROW = 4


def llama(
    *, layers: int, width: int, heads: int, feed_forward: int, vocabulary: int
) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": feed_forward,
        "vocab_size": vocabulary,
    }


@dataclass(frozen=True)
class Workload:
    sizes: dict[str, int] = field(hash=False)
    sequence_length: int
    rows: int
    """In a step, over all ranks."""
    steps: int
    ranks: int = 2
    micro_batch_size: int | None = None
    """Without one, the trainer takes the largest that fits and a peer a rank's whole share."""
    device: Literal["cpu", "cuda"] = "cpu"
    mode: Mode = "fp32"
    tf32: bool = True
    strategy: Strategy = "full"
    checkpoint_every_steps: int | None = None
    peer_saves_memory: bool = False
    """Trainer recomputes its blocks, and takes its loss in chunks."""
    lora: bool = False
    """With the default rank and targets."""
    model_type: str = "llama"
    data: Literal["tokens", "packed chats", "unpacked chats"] = "tokens"

    @property
    def tokens_per_step(self) -> int:
        return self.rows * self.sequence_length

    @property
    def config(self) -> dict[str, Any]:
        """The arguments of `AutoConfig.for_model`."""
        config = preset_config("tiny", self.sizes) | {"model_type": self.model_type}
        return config | {"max_position_embeddings": self.sequence_length, "use_cache": False}

    @property
    def is_hollow(self) -> bool:
        """Whether the job loads a model, since no preset would do."""
        return self.lora or self.model_type != "llama"

    def tokens(self) -> np.ndarray:
        """Random tokens from the whole vocabulary: the rows of every step, and one to spare."""
        shape = (self.steps * self.rows + 1, self.sequence_length)
        return np.random.default_rng(0).integers(self.sizes["vocab_size"], size=shape)

    def job_spec(self, folder: Path) -> JobSpec:
        """Write the data to a folder, and return a job that has its output there too."""
        model = {"preset": "tiny", "config": self.sizes}
        if self.is_hollow:
            model = write_hollow(folder / "base", self.config) | {"lora": {} if self.lora else None}
        fields = {
            "gpusPerWorker": self.ranks,
            "model": model,
            "data": self._write_data(folder) | {"sequenceLength": self.sequence_length},
            "training": {
                "steps": self.steps,
                "globalBatchSize": self.rows,
                "microBatchSize": self.micro_batch_size,
                "learningRate": LEARNING_RATE,
                "schedule": "constant",
                "betas": list(BETAS),
                "weightDecay": WEIGHT_DECAY,
                "maxGradNorm": MAX_GRAD_NORM,
                "logEverySteps": 1,
            },
            "precision": {"mode": self.mode, "tf32": self.tf32},
            "sharding": {"strategy": self.strategy},
            "output": {
                "uri": str(folder / "output"),
                "checkpointEverySteps": self.checkpoint_every_steps,
            },
        }
        return JobSpec.model_validate(fields)

    def _write_data(self, folder: Path) -> dict[str, Any]:
        if self.data == "tokens":
            self.tokens().astype(np.uint32).tofile(path := folder / "tokens.bin")
            return {"train": [{"uri": str(path)}], "tokenDtype": "uint32"}
        # A token is a byte, and the chat template adds a few.
        packed = self.data == "packed chats"
        longest = self.sequence_length // 2 if packed else CHAT_TOKENS
        count = self.steps * self.rows * (_PACKED_CHATS_A_ROW if packed else 1)
        sizes = np.random.default_rng(0).integers(10, longest // 2 - 10, count)
        chats = ({"prompt": "a" * size, "completion": "b" * size} for size in sizes)
        (path := folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
        return {"train": [{"uri": str(path)}], "packing": packed}
