"""The figures that a trainer reports: its setup, its progress and its saves."""

import re
from typing import Annotated

from pydantic import Field

from mptj_api.protocol.bounds import Amount, OptimisationName, Timestamp, WholeNumber
from mptj_api.spec import Checkpointing, Mode
from mptj_api.wire import Record

MAX_NAMED_LOSSES = 32
MAX_WORST_LAYERS = 3
MAX_NAMED_LAYERS = 16
MAX_LAYER_NAME_LENGTH = 80
_NAME_CHARACTERS = "-A-Za-z0-9_."

LayerName = Annotated[str, Field(pattern=rf"^[{_NAME_CHARACTERS}]{{1,{MAX_LAYER_NAME_LENGTH}}}$")]
"""A module's name in the model, such as `model.layers.3.mlp.down_proj`."""
WorstLayers = Annotated[
    dict[LayerName, Annotated[float, Field(ge=0)]], Field(max_length=MAX_WORST_LAYERS)
]
NamedLosses = Annotated[
    dict[Annotated[str, Field(pattern=rf"^[{_NAME_CHARACTERS}]{{1,32}}$")], float],
    Field(max_length=MAX_NAMED_LOSSES),
]
_Limit = Annotated[float, Field(gt=0)]
_Width = Annotated[int, Field(ge=1, lt=10**6)]


def as_layer_name(name: str) -> str:
    """Turn a module's name into a valid `LayerName`. A model's own code may use any name."""
    return re.sub(f"[^{_NAME_CHARACTERS}]", "_", name)[-MAX_LAYER_NAME_LENGTH:]


class Saved(Record):
    """A committed checkpoint or snapshot."""

    step: WholeNumber
    time: Timestamp


class Widths(Record):
    """A round's layout. `data` times `context` is the number of ranks."""

    data: _Width
    """The number of shares that each batch's rows are dealt into."""
    context: _Width
    """The number of ranks that split each row's tokens."""
    expert: _Width
    """The number of ranks that split each block's experts."""

    @property
    def is_plain(self) -> bool:
        """Whether the layout is data parallelism alone."""
        return self.context == self.expert == 1

    def describe(self) -> str:
        """Name the widths in use, as in `data 2, context 8`."""
        used = (f"{name} {width}" for name, width in self if name == "data" or width > 1)
        return ", ".join(used)


class Setup(Record):
    """How the trainer chose to run a round. It is reported just before the round's first step."""

    precision: Mode
    micro_batch_size: int = Field(ge=1, le=2**31)
    activation_checkpointing: Checkpointing
    resumed_from_step: WholeNumber
    total_steps: WholeNumber
    recomputed_blocks: WholeNumber | None = None
    """How many blocks `activation_checkpointing` applies to."""
    optimisations: list[OptimisationName] = Field(default_factory=list, max_length=16)
    """The optimisations in use."""
    all_reduce_bytes_per_second: Amount | None = None
    """The bus bandwidth between workers, as measured when the round began."""
    from_snapshot: bool = False
    """The round resumed from the workers' memory."""
    layout: Widths | None = None
    tiled_mlps: bool | None = None
    """Each MLP takes its tokens a part at a time."""
    offloaded_blocks: WholeNumber | None = None
    """How many blocks keep their input in host memory until the backward pass."""
    planned_bytes: WholeNumber | None = None
    """The memory that the plan expects each device to need."""
    least_bytes: WholeNumber | None = None
    """What each device would need under the leanest plan for these ranks."""
    sent_bytes: WholeNumber | None = None
    """The bytes that the plan expects a worker to send to other workers in each step."""


class Skips(Record):
    """Counts of the steps that were skipped since the run began, by reason."""

    overflow: WholeNumber = 0
    """The scaled gradients left FP16's range."""
    nonfinite_loss: WholeNumber = 0
    nonfinite_grad: WholeNumber = 0
    """Gradients were not finite, though the loss was finite and no loss scale was in use."""
    spike: WholeNumber = 0
    """The step was a spike, and `training.spikes` is `skip` or the step's replays disagreed."""


class Verdicts(Record):
    """Counts of the suspect steps since the run began, by cause."""

    hardware: WholeNumber = 0
    """A replay differed by more than rounding."""
    precision: WholeNumber = 0
    """The result repeated, and was not finite."""
    data: WholeNumber = 0
    """The result repeated, and some rows stand out."""
    unexplained: WholeNumber = 0


class LayerFigures(Record):
    """The worst few layers of a logged step by each measure, the worst first."""

    activations: WorstLayers = Field(default_factory=dict)
    """The largest magnitude in a block's output. A value that is not finite counts as the limit."""
    gradients: WorstLayers = Field(default_factory=dict)
    """The largest magnitude in the gradient of a block's output, without the loss scale."""
    activation_limit: _Limit = 1
    """The largest finite number of the compute dtype."""
    gradient_limit: _Limit = 1
    """`activation_limit` divided by the loss scale."""
    underflow: WorstLayers = Field(default_factory=dict)
    """The share of the non-zero values in a block's gradient that are below the normal range."""
    fp8_errors: WorstLayers = Field(default_factory=dict)
    """How far a linear layer's results are from BF16's, as a share of their size."""
    expert_loads: WorstLayers = Field(default_factory=dict)
    """The tokens of a router's busiest expert in the whole step, as a multiple of an even share."""
    bf16_layers: list[LayerName] = Field(default_factory=list, max_length=MAX_NAMED_LAYERS)
    """The latest layers that `precision.fp8.adaptive` has moved to BF16, oldest first."""
    bf16_layer_count: Annotated[int, Field(ge=0, lt=10**6)] = 0
    """How many layers have been moved to BF16 in all."""


class Progress(Record):
    """The figures of the last logged step. They are the same on every worker, unless noted.

    A figure that is not finite is None.
    """

    step: WholeNumber
    total_steps: WholeNumber
    loss: float | None = None
    eval_loss: float | None = None
    """The latest evaluation loss, which may be of an earlier step."""
    eval_step: WholeNumber | None = None
    """The step at which `eval_loss` was measured."""
    eval_losses: NamedLosses | None = None
    """The finite losses at `eval_step`, by the data's name. Only the history has room for all."""
    best_step: WholeNumber | None = None
    """With `output.keepBest`: the step with the lowest evaluation loss."""
    epoch: float | None = None
    grad_norm: float | None = None
    learning_rate: float = 0
    loss_scale: float = 1
    grad_underflow_ratio: float | None = None
    skips: Skips = Field(default_factory=Skips)
    verdicts: Verdicts | None = None
    layers: LayerFigures | None = None
    tokens: WholeNumber = 0
    """Tokens in all steps so far."""
    tokens_per_second: Amount = 0
    step_seconds: Amount = 0
    mfu: Amount | None = None
    kept_seconds: Amount = 0
    """Time that this job spent on the steps up to `step`: the numerator of goodput."""
    compute_seconds: Amount | None = None
    """This worker's own time in the forward passes of a step, without waiting for its peers."""
    compute_tokens: WholeNumber | None = None
    """The tokens in the passes that `compute_seconds` timed."""
    gpu_memory_peak_bytes: WholeNumber | None = None
    """The highest peak among this worker's GPUs."""
    of_script: bool | None = None
    """A user's script reported these figures, so None or 0 may mean "not reported"."""
