"""`spec.training`, `spec.precision` and `spec.sharding`."""

import math
from typing import Annotated, Literal

from pydantic import Field

from mptj_api.spec.base import Count, Name, Natural, Part, Ratio, Rule, at_most_one, exactly_one

Mode = Literal["bf16", "fp16", "fp8", "fp32"]
Dtype = Literal["bf16", "fp16", "fp32"]
Fp8Recipe = Literal["tensorwise", "rowwise"]
Strategy = Literal["full", "hybrid", "gradOp", "none"]
Checkpointing = Literal["none", "selective", "full"]

LARGEST_CHOSEN_BATCH = 32


def compute_dtype(mode: Mode) -> Dtype:
    """The dtype of activations. FP8 covers the linear layers, and leaves the rest in BF16."""
    return "bf16" if mode == "fp8" else mode


class ProfileSpec(Part):
    """Profile some steps on rank 0, and write the trace to `profile/` in the output folder."""

    first_step: Count = 10
    """The first step to profile. A round's first few steps are not typical."""
    steps: int = Field(default=3, ge=1, le=100)
    """How many steps to profile."""


class TrainingSpec(Part):
    """The run's length, the optimizer (AdamW) and its schedule.

    Set exactly one of `steps` and `epochs`.
    """

    steps: Count | None = None
    """Optimizer steps in the run."""
    epochs: float | None = Field(default=None, gt=0, le=1_000_000)
    """Passes over the training data. With weighted sources, an epoch is as many rows as all sources
    have together."""
    global_batch_size: int | None = Field(default=None, ge=1, le=2**24)
    """Rows in a step, over all ranks. Any number works with any number of ranks. Default: chosen
    from the data, at most 32, and fewer if `epochs` would give under 100 steps."""
    micro_batch_size: Count | None = None
    """The most rows in one forward pass on one rank. Default: the largest size that fits and needs
    little padding."""
    learning_rate: float = Field(gt=0)
    """The peak learning rate. A new run refuses a rate above 1."""
    min_learning_rate_ratio: Ratio = 0.1
    """The final learning rate, as a share of the peak."""
    warmup_steps: Natural | None = None
    """Steps over which the learning rate rises to its peak. Default: no warm-up."""
    warmup_ratio: Ratio | None = None
    """The warm-up as a share of the run, in place of `warmupSteps`."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the learning rate falls after the warm-up. `wsd` holds the peak, then falls linearly."""
    decay_steps: Count | None = None
    """The step at which the learning rate reaches its minimum. Default: the last step."""
    cooldown_ratio: float = Field(default=0.1, gt=0, le=1)
    """The share of `decaySteps` over which `wsd` falls."""
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        default_factory=lambda: [0.9, 0.95], min_length=2, max_length=2
    )
    """AdamW's two decay rates."""
    weight_decay: float = Field(default=0.1, ge=0)
    """Weight decay for matrices. Norms and biases get none."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Gradients are clipped to this norm. 0 turns clipping off."""
    seed: Natural = 0
    """The seed for new weights and for the order of the data."""
    spikes: Literal["report", "skip", "ignore"] = "report"
    """What to do when the loss or gradient norm spikes. `report` and `skip` replay the step, and
    discard a result that does not repeat. If the spike repeats, `report` applies the step and
    `skip` leaves it out. `ignore` replays nothing."""
    log_every_steps: Count = 10
    """Steps between updates of the history, status and metrics. The last step is always logged."""
    eval_every_steps: Count | None = None
    """Steps between evaluations. The last step is always evaluated if there is evaluation data.
    Default: only the last step, or about ten times with `output.keepBest`."""
    eval_at_start: bool = False
    """Also evaluate before the first step, as step 0."""
    compile: bool | None = None
    """Compile each block with `torch.compile`. Default: true on a GPU."""
    profile: ProfileSpec | None = None

    rules = (exactly_one("steps", "epochs"), at_most_one("warmup_steps", "warmup_ratio"))

    @property
    def batch_size(self) -> int:
        """The rows in a step or, until the data has decided that, the most that there may be."""
        return self.global_batch_size or LARGEST_CHOSEN_BATCH


class LossScaleSpec(Part):
    """How the loss is scaled in FP16, to keep small gradients from rounding to zero."""

    dynamic: bool = True
    """Lower the scale on overflow, and raise it otherwise."""
    initial: float = Field(default=65536, gt=0, le=1e18)
    """The first step's scale, or every step's if `dynamic` is false."""
    min: float = Field(default=1, gt=0)
    """The lowest dynamic scale, at most `initial`. Repeated overflow at this scale counts as
    divergence."""
    growth_interval: Count = 1000
    """The scale doubles after this many steps in a row without overflow."""
    hysteresis: Count = 2
    """Once there have been this many overflows since the scale last grew, each overflow halves
    it."""

    rules = (
        Rule(
            "min must not be above initial",
            "!self.dynamic || double(self.min) <= double(self.initial)",
            lambda scale: not scale.dynamic or scale.min <= scale.initial,
        ),
    )


class Fp8Spec(Part):
    """FP8 settings, allowed only when `mode` is `fp8`."""

    recipe: Fp8Recipe = "tensorwise"
    """One scale per tensor, or one per row. `rowwise` is slower, and confines an outlier's damage
    to its row. Stacked experts always have one per row."""
    exclude: list[Name] | None = Field(default=None, max_length=1024)
    """Linear layers and experts to keep in BF16, by name or name suffix. `*` is a wildcard, as in
    `layers.0.*`."""
    adaptive: bool = False
    """Move a linear layer to BF16 for the rest of the run if its FP8 error is too large."""

    @property
    def can_gather_in_fp8(self) -> bool:
        """Whether FSDP may gather the weights in FP8.

        torchao gathers with one scale a tensor, and an adaptive layer needs its BF16 weight.
        """
        return self.recipe == "tensorwise" and not self.adaptive


class PrecisionSpec(Part):
    """Number formats. Master weights and optimizer state are always FP32."""

    mode: Mode = "bf16"
    """The format of the forward and backward passes."""
    reduce_dtype: Dtype = "fp32"
    """The format in which ranks sum their gradients. `fp16` is allowed only when `mode` is
    `fp16`."""
    buffer_dtype: Dtype | None = None
    """The format of the model's buffers. Rotary frequencies always stay FP32. Default: the format
    of the activations."""
    tf32: bool = True
    """Let FP32 matrix products use TF32 on GPUs that have it."""
    loss_scale: LossScaleSpec = Field(default_factory=LossScaleSpec)
    """Loss scaling, which applies while the job trains in FP16."""
    fallback: Literal["none", "bf16", "fp16", "fp32"] = "none"
    """The mode to switch to if the GPU lacks `mode`, or if training diverges. It must differ from
    `mode`."""
    fp8: Fp8Spec | None = None

    rules = (
        Rule(
            "fallback must differ from mode",
            "self.fallback != self.mode",
            lambda precision: precision.fallback != precision.mode,
        ),
        Rule(
            "reduceDtype fp16 needs mode fp16, whose loss scale keeps gradients in range",
            "self.reduceDtype != 'fp16' || self.mode == 'fp16'",
            lambda precision: precision.reduce_dtype != "fp16" or precision.mode == "fp16",
        ),
        Rule(
            "the fp8 settings need mode fp8: set that, or remove them",
            "!has(self.fp8) || self.mode == 'fp8'",
            lambda precision: precision.fp8 is None or precision.mode == "fp8",
        ),
    )

    @property
    def fp8_settings(self) -> Fp8Spec:
        return self.fp8 or Fp8Spec()

    @property
    def fallback_mode(self) -> Mode | None:
        return None if self.fallback == "none" else self.fallback

    def mode_on(self, *, has_fp8: bool) -> Mode | None:
        """Return the mode to use on GPUs with or without FP8, or None if the job can't run."""
        return self.mode if has_fp8 or self.mode != "fp8" else self.fallback_mode


class ShardingSpec(Part):
    """How the model is spread over the ranks.

    `contextParallel` and `expertParallel` must divide `workers` times `gpusPerWorker` or, with a
    lower `minWorkers`, `gpusPerWorker`. `expertParallel` must divide `gpusPerWorker` under the
    `hybrid` strategy too, and be 1 under `none`.
    """

    strategy: Strategy = "full"
    """`full` shards over all ranks, and `hybrid` shards within each worker. `gradOp` is like
    `full`, but keeps the gathered weights for the whole step. `none` gives each rank a whole
    copy."""
    activation_checkpointing: Literal["auto", "none", "selective", "full"] = "auto"
    """What the backward pass recomputes: everything except matrix products (`selective`), or whole
    blocks (`full`). `auto` recomputes only as much as is needed to fit in memory."""
    context_parallel: Count | None = None
    """The number of ranks that split each row's tokens. Default: chosen in each round."""
    expert_parallel: Count | None = None
    """The number of ranks that split each block's experts. Default: chosen in each round."""
    cpu_offload: bool = False
    """Keep master weights, gradients and optimizer state in host memory."""

    @property
    def rank_multiple(self) -> int:
        """The number that must divide a round's ranks, for the widths that are set."""
        return math.lcm(self.context_parallel or 1, self.expert_parallel or 1)
