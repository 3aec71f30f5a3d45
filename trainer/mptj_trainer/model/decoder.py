"""A causal language model as objectives see it: hidden states, and how they become logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from transformers import PreTrainedModel

from mptj_api.errors import BadInputError
from mptj_trainer.data import IGNORED
from mptj_trainer.model.balance import Balancer, Router, counted_positions
from mptj_trainer.model.rotary import RotaryBySample
from mptj_trainer.model.row_split import RowSplit
from mptj_trainer.ranks.exchanges import EXCHANGES

_PROBE_LENGTH = 16
_LOUDER = 32
_Result = TypeVar("_Result")


class Pass(NamedTuple):
    """The rows of one forward pass. Each tensor is rows by positions."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor | None


@dataclass(frozen=True)
class Head:
    """What a model does to turn its last hidden states into logits."""

    multiplier: float = 1.0
    cap: float | None = None

    @classmethod
    def guess(cls, config: Any) -> Self:
        scale = getattr(config, "logit_scale", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        return cls(scale / divisor, getattr(config, "final_logit_softcapping", None))

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = F.linear(hidden.to(weight.dtype), weight, bias)
        if self.multiplier != 1:
            logits = logits * self.multiplier
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


class Decoder(nn.Module):
    """The root module that FSDP wraps. The model's weights can be used only during a call."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.head: Head | None = Head()
        """None for a model whose logits only its own forward pass can give."""
        self.split = RowSplit()
        """A pass has whole rows. Hidden states and logits are of this rank's stretch of them."""
        self.routers: list[Router] = []
        self.balancer: Balancer | None = None
        self.rotary: RotaryBySample | None = None
        self.fp32_group: nn.Module | None = None
        """Calling this group gathers the parameters that stay in FP32, for the whole pass."""
        self.head_group: nn.Module | None = None
        """Calling this group gathers an untied output layer, and passes hidden states on."""

    def forward(self, batch: Pass, work: Callable[["Decoder", Pass], _Result]) -> _Result:
        """Return `work(self, batch)`, which may call `hidden_states` or `logits` once."""
        if self.fp32_group is not None:
            self.fp32_group()
        if self.split.width > 1:
            batch = self._ready_to_split(batch)
        if EXCHANGES.experts:
            EXCHANGES.needed = self.split.own(counted_positions(batch.targets)).flatten()
        if self.rotary is not None:
            self.rotary.begin_pass(batch.targets, batch.positions)
        return work(self, batch)

    def hidden_states(self, batch: Pass) -> Tensor:
        """Return the last hidden state of each position, flattened, and gather the output layer."""
        hidden: Tensor = self.model.base_model(**self._arguments(batch))[0].flatten(0, 1)
        return hidden if self.head_group is None else self.head_group(hidden)

    def logits(self, batch: Pass) -> Tensor:
        """Return all logits at once, from the model's own forward pass."""
        if self.head_group is not None:
            self.head_group()
        logits: Tensor = self.model(**self._arguments(batch)).logits
        return logits

    def find_head(self, device: torch.device) -> None:
        """Keep the `Head` that the config suggests, if it gives the model's own logits."""
        inputs = torch.arange(1, _PROBE_LENGTH + 1, device=device).repeat(2, 1)
        self.head = Head.guess(self.model.config.get_text_config())
        try:
            theirs, ours = self(Pass(inputs, inputs, None), Decoder._both_logits)
        except ValueError as error:  # This is the model's first pass, and nothing is tuned yet.
            raise BadInputError(
                f'{type(self.model).__name__} failed in a first pass on text alone: "{error}" Use '
                "a causal language model that needs no other input."
            ) from error
        if theirs.shape != ours.shape or not all(map(_close, theirs, ours)):
            self.head = None

    def _ready_to_split(self, batch: Pass) -> Pass:
        """Pad the rows, and state their positions, which the model would take from a stretch."""
        split, (inputs, targets, positions) = self.split, batch
        if positions is None:
            positions = torch.arange(inputs.size(1), device=inputs.device).expand_as(inputs)
        # The padding's position is 0, since some rotary tables go by the largest.
        padded = Pass(*map(split.padded, (inputs, targets, positions), (0, IGNORED, 0)))
        split.length = padded.inputs.size(1)
        return padded

    def _arguments(self, batch: Pass) -> dict[str, Any]:
        arguments: dict[str, Any] = {"input_ids": self.split.own(batch.inputs), "use_cache": False}
        # transformers keeps attention within each run of positions.
        if batch.positions is not None:
            arguments["position_ids"] = batch.positions
        return arguments

    def _both_logits(self, batch: Pass) -> tuple[Tensor, Tensor]:
        """Return the model's own logits, and `Head`'s from the same hidden states (or none)."""
        hidden: list[Tensor] = []

        def keep(_module: nn.Module, _inputs: Any, output: Any) -> None:
            output[0][-1] *= _LOUDER  # A cap that the config does not name shows in large logits.
            hidden.append(output[0])

        with self.model.base_model.register_forward_hook(keep):
            theirs = self.logits(batch)
        layer = self.model.get_output_embeddings()
        is_linear = layer is not None and type_before_parametrizations(layer) is nn.Linear
        plain = is_linear and hidden and hidden[0].shape[-1] == layer.in_features
        if not plain or self.head is None:
            return theirs, theirs.new_empty(0)
        return theirs, self.head.logits(hidden[0], layer.weight, layer.bias)


def _close(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors are equal but for rounding. Overflow is left to training."""
    tolerance = 8 * torch.finfo(other.dtype).eps + 1e-5
    return not bool((one - other).abs().max() > tolerance * one.abs().max())
