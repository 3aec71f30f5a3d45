"""`spec.training`, `spec.precision` and `spec.sharding`."""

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
    """Steps to trace on the lead rank, into `profile/` in the output folder."""

    first_step: Count = 10
    """The first step to trace. The first few of a round are still warming up."""
    steps: int = Field(default=3, ge=1, le=100)
    """How many steps to trace."""


class TrainingSpec(Part):
    """The optimizer (AdamW), its schedule, and the length of the run."""

    steps: Count | None = None
    """Optimizer steps in the run."""
    epochs: float | None = Field(default=None, gt=0, le=1_000_000)
    """Passes over the training data, in place of `steps`. With weights, an epoch is as many rows
    as all sources have together."""
    global_batch_size: int | None = Field(default=None, ge=1, le=2**24)
    """Rows in a step, over all ranks. It need not divide by the number of ranks. Default: chosen
    from the data when the run begins: at most 32, and fewer where `epochs` would otherwise come to
    under 100 steps."""
    micro_batch_size: Count | None = None
    """The most rows in one forward pass of one rank. Default: the largest that fits and pads
    little."""
    learning_rate: float = Field(gt=0)
    """The peak learning rate. A new run takes at most 1."""
    min_learning_rate_ratio: Ratio = 0.1
    """The final learning rate, as a share of the peak."""
    warmup_steps: Natural | None = None
    """Steps over which the rate rises to its peak. Default: none."""
    warmup_ratio: Ratio | None = None
    """The warm-up as a share of the run, in place of `warmupSteps`."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the rate falls after the warm-up. `wsd` holds the peak, then falls in a straight line."""
    decay_steps: Count | None = None
    """The step at which the rate reaches its minimum. Default: the last."""
    cooldown_ratio: float = Field(default=0.1, gt=0, le=1)
    """The share of `decaySteps` over which `wsd` falls."""
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        default_factory=lambda: [0.9, 0.95], min_length=2, max_length=2
    )
    """AdamW's two decay rates."""
    weight_decay: float = Field(default=0.1, ge=0)
    """Applied to matrices, and not to norms or biases."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Gradients are clipped to this norm; 0 turns clipping off."""
    seed: Natural = 0
    """Decides the new weights and the order of the data."""
    spikes: Literal["report", "skip", "ignore"] = "report"
    """What to do with a step whose loss or gradient norm is far above the recent ones. `report`
    and `skip` replay it, and heal a result that does not repeat. A result that repeats is
    explained, and then applied (`report`) or left out (`skip`). `ignore` replays nothing."""
    log_every_steps: Count = 10
    """How often history, status and metrics get new values. The last step is always logged."""
    eval_every_steps: Count | None = None
    """How often to evaluate. With evaluation data, the last step is always evaluated. Default:
    with `output.keepBest` about ten times in the run, and otherwise only that step."""
    eval_at_start: bool = False
    """Also evaluate before the first step, as step 0."""
    compile: bool | None = None
    """Run each block through `torch.compile`. Default: on a GPU."""
    profile: ProfileSpec | None = None

    rules = (exactly_one("steps", "epochs"), at_most_one("warmup_steps", "warmup_ratio"))

    @property
    def batch_size(self) -> int:
        """The rows in a step or, until the data has decided that, the most that there may be."""
        return self.global_batch_size or LARGEST_CHOSEN_BATCH


class LossScaleSpec(Part):
    """How the loss is scaled in FP16, to keep small gradients from rounding to zero."""

    dynamic: bool = True
    """Lower the scale on overflow, and raise it when there is none."""
    initial: float = Field(default=65536, gt=0, le=1e18)
    """The scale of the first step; of all steps, if it is not dynamic."""
    min: float = Field(default=1, gt=0)
    """The floor. Overflow that goes on at the floor means that the run has diverged."""
    growth_interval: Count = 1000
    """The scale doubles after this many steps in a row without overflow."""
    hysteresis: Count = 2
    """The scale halves from this many overflows on, counted since it last grew."""

    rules = (
        Rule(
            "min must not be above initial",
            "!self.dynamic || double(self.min) <= double(self.initial)",
            lambda scale: not scale.dynamic or scale.min <= scale.initial,
        ),
    )


class Fp8Spec(Part):
    """How `mode: fp8` scales values, and which layers it leaves in BF16."""

    recipe: Fp8Recipe = "tensorwise"
    """One scale for each tensor, or for each of its rows, which is slower and keeps an outlier
    from spoiling the other rows."""
    exclude: list[Name] | None = Field(default=None, max_length=1024)
    """Linear layers that stay in BF16, by their names or the ends of them. `*` stands for any
    text, as in `*.down_proj` or `layers.0.*`. Default: none."""
    adaptive: bool = False
    """Move each layer that FP8 serves badly to BF16, for the rest of the run."""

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
    """The format in which ranks add up their gradients."""
    buffer_dtype: Dtype | None = None
    """The format of the model's buffers. Default: the compute dtype. Rotary frequencies always
    stay FP32."""
    tf32: bool = True
    """Let FP32 matrix products use TF32 on GPUs that have it."""
    loss_scale: LossScaleSpec = Field(default_factory=LossScaleSpec)
    """Loss scaling, which applies while the mode in force is `fp16`."""
    fallback: Literal["none", "bf16", "fp16", "fp32"] = "none"
    """The mode to use where the GPU lacks `mode`, and from the moment that `mode` diverges."""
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
    """How the model is spread over the ranks."""

    strategy: Strategy = "full"
    """`full` shards everything over all ranks, and `hybrid` within each worker. `gradOp` is `full`
    but keeps the gathered weights through a step. `none` gives each rank a whole copy."""
    activation_checkpointing: Literal["auto", "none", "selective", "full"] = "auto"
    """What to recompute in the backward pass: all but matrix products (`selective`), or whole
    blocks (`full`). `auto` takes the least that fits, in only as many blocks as memory needs."""
    context_parallel: Count | None = None
    """The number of ranks that split each row's tokens. Default: chosen in each round."""
    expert_parallel: Count | None = None
    """The number of ranks that split each block's experts. Default: chosen in each round."""
    cpu_offload: bool = False
    """Keep master weights, gradients and optimizer state in host memory."""
