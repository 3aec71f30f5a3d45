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
    """Train small matrices beside some layers, and leave the model's own weights as they are."""

    rank: int = Field(default=16, ge=1, le=4096)
    """The inner size of each pair of matrices."""
    alpha: float | None = Field(default=None, gt=0)
    """Each pair's product is scaled by `alpha / rank`. Default: twice the rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of each pair's inputs to drop."""
    targets: list[Name] | None = Field(default=None, min_length=1, max_length=1024)
    """Linear layers of the blocks, by the ends of their names, such as `q_proj`. Default: all
    that PEFT can adapt and that get a gradient, but for routers."""

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2.0 * self.rank

    def normalized(self) -> "LoraSpec":
        """Return the form that a run stores, which is equal for specs that train alike."""
        return self.but(
            alpha=self.effective_alpha, targets=self.targets and sorted({*self.targets})
        )


class FromCheckpointSpec(Part):
    """Begin a new run from a checkpoint of another run, which is only read."""

    uri: FolderUri
    """The other run's output folder."""
    step: CheckpointStep | None = None
    """The checkpoint's step, or `best` for the one with the lowest evaluation loss when the branch
    first starts. Default: the newest."""
    optimizer: bool = True
    """Take AdamW's moments too."""


class ModelSpec(Part):
    """The model to train."""

    uri: ModelUri | None = None
    """A transformers causal language model to start from: `hf://owner/name`, with `@revision` if
    you like, or a folder."""
    preset: Preset | None = None
    """A Llama shape to train from new weights."""
    from_checkpoint: FromCheckpointSpec | None = None
    lora: LoraSpec | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    """Overrides of the transformers config, such as `num_hidden_layers`. One that would have no
    effect is refused."""
    tokenizer: ModelUri | None = None
    """`bytes`, or the URI of a tokenizer, which also sets a preset's vocabulary. Default: the
    model's own, and `bytes` for a preset."""
    add_tokens: list[Name] | None = Field(default=None, min_length=1, max_length=65_536)
    """Texts to make single tokens of, such as a chat template's markers. The embedding grows to
    hold them. They must fit in a pod's annotations, which hold 256 KiB. Default: none."""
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
