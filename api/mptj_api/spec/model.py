"""`spec.model`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, WithJsonSchema

from mptj_api import uris
from mptj_api.spec.base import MAX_URI_LENGTH, Name, Natural, Part, Rule, exactly_one
from mptj_api.spec.data import FolderUri
from mptj_api.spec.presets import Preset

ModelUri = Annotated[
    str, Field(max_length=MAX_URI_LENGTH, pattern=uris.pattern("hf", "pvc", "s3", "gs"))
]


def _refuse_other_words(step: object) -> object:
    if isinstance(step, str) and step != "best" and not step.isdecimal():
        raise ValueError("must be a step's number, or best. For the newest, leave it out")
    return step


_STEP_BOUNDS = {key: TypeAdapter(Natural).json_schema()[key] for key in ("minimum", "maximum")}
CheckpointStep = Annotated[
    Natural | Literal["best"],
    BeforeValidator(_refuse_other_words),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": "^best$", **_STEP_BOUNDS}),
]


class LoraSpec(Part):
    """Train LoRA adapters, and freeze the model's own weights."""

    rank: int = Field(default=16, ge=1, le=4096)
    """The rank of each adapter."""
    alpha: float | None = Field(default=None, gt=0)
    """An adapter's output is scaled by `alpha / rank`. Default: twice the rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on an adapter's input."""
    targets: list[Name] | None = Field(default=None, min_length=1, max_length=1024)
    """The linear layers to adapt, by name suffix, such as `q_proj`. Default: every layer in the
    blocks that PEFT can adapt and that gets a gradient, except routers."""

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2.0 * self.rank

    def normalized(self) -> "LoraSpec":
        """Return the form that a run stores, which is equal for specs that train alike."""
        return self.but(
            alpha=self.effective_alpha, targets=self.targets and sorted({*self.targets})
        )


class FromCheckpointSpec(Part):
    """Start a branch from another run's checkpoint. The other run is only read."""

    uri: FolderUri
    """The other run's output folder."""
    step: CheckpointStep | None = None
    """The checkpoint's step. `best` means the lowest evaluation loss at the time the branch first
    starts. Default: the newest checkpoint."""
    optimizer: bool = True
    """Also load the optimizer's state."""


class ModelSpec(Part):
    """The model to train. Set exactly one of `uri`, `preset` and `fromCheckpoint`."""

    uri: ModelUri | None = None
    """A transformers causal language model: `hf://owner/name`, `hf://owner/name@revision` or a
    folder."""
    preset: Preset | None = None
    """The size of a Llama to train from random weights. `lora` needs `uri` or `fromCheckpoint`
    instead."""
    from_checkpoint: FromCheckpointSpec | None = None
    lora: LoraSpec | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    """Overrides of the transformers config, such as `num_hidden_layers`. An override that has no
    effect is refused."""
    tokenizer: ModelUri | None = None
    """`bytes`, or a tokenizer's URI. A preset takes its vocabulary from the tokenizer. Default: the
    model's tokenizer, or `bytes` for a preset."""
    add_tokens: list[Name] | None = Field(default=None, min_length=1, max_length=65_536)
    """New tokens, such as a chat template's special tokens. The embedding grows to hold them. The
    list must fit in a pod's 256 KiB of annotations."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model or tokenizer."""

    rules = (
        exactly_one("preset", "uri", "from_checkpoint"),
        Rule(
            "lora needs trained weights, and a preset has none: set uri in its place",
            "!(has(self.lora) && has(self.preset))",
            lambda model: model.lora is None or model.preset is None,
        ),
    )
