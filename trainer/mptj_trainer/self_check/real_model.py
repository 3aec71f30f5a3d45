"""The check of a round's own model, on real rows, before the first step at each layout."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from mptj_api.errors import BadInputError
from mptj_api.protocol.down import Optimisation
from mptj_api.protocol.figures import Setup
from mptj_api.sizing.memory import LOGITS_PER_CHUNK, rows_per_chunk
from mptj_trainer.model.attention import fastest_kernels, own_attention
from mptj_trainer.model.decoder import Pass
from mptj_trainer.model.fp8.experts import own_experts
from mptj_trainer.objectives.base import Objective
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.self_check.architecture import check_loaded
from mptj_trainer.self_check.comparison import FP32_TOLERANCE, Comparison, Difference
from mptj_trainer.step.suspects.rounding import NOISE

_DEVIATIONS = 3
_DROPOUT_RATE = re.compile(r"(dropout(_p|_prob|_rate)?|pdrop|layerdrop)$")
KERNELS = {
    Optimisation.COMPILE,
    Optimisation.CUDNN_ATTENTION,
    Optimisation.FLEX_ATTENTION,
    Optimisation.FP8_ALL_GATHER,
    Optimisation.FP8_EXPERTS,
    Optimisation.CONTEXT_PARALLEL,
}


class WrongKernelError(RuntimeError):
    """The check failed with optimisations in use. Later rounds try without each of them."""


@dataclass(frozen=True)
class SelfCheck:
    """All ranks run the same rows. They fail together or not at all, and change no state."""

    sharded: ShardedModel
    attention: str
    """The attention that transformers gave the model."""

    def shares_rows(self) -> bool:
        """Refuse a model that is not causal, and return whether chats can share a row in it."""
        with self._leaving_no_trace():
            return check_loaded(self._comparison())

    def run(self, batch: Pass, objective: Objective, setup: Setup) -> None:
        """Compare a pass that is computed as a step's is, so that both share what is compiled."""
        device = self.sharded.mesh.world.device
        losses = partial(objective.losses, factor=1.0)
        is_compiled = Optimisation.COMPILE in setup.optimisations  # Its graphs hold the rates.
        dropout = nullcontext() if is_compiled else _without_dropout(self.sharded.model)
        with self._leaving_no_trace(), fastest_kernels(device), dropout:
            found = replace(self._comparison(), losses=losses).difference(batch)
        if not found:
            return
        finding = (
            f"The self-check found that in {type(self.sharded.model).__name__}, {found.value}."
        )
        if KERNELS.intersection(setup.optimisations):
            raise WrongKernelError(finding)
        if self.sharded.mesh.layout.context > 1:
            cure = (
                "Its rows were split among ranks. Set sharding.contextParallel to 1, with a lower "
                "data.sequenceLength if whole rows don't fit."
            )
        elif batch.positions is not None and found is not Difference.LATER_TOKENS:
            cure = "Set data.packing to false, with another output folder if this run has trained."
        elif found is Difference.LOSS:
            cure = (
                "If the model's code scales its positions with a row's length, lower "
                "data.sequenceLength to the length at which that begins."
            )
        else:
            cure = "It would not learn to predict the next token. Use a causal language model."
        raise BadInputError(f"{finding} {cure}")

    def _comparison(self) -> Comparison:
        sharded, world = self.sharded, self.sharded.mesh.world
        rounds = sharded.mode != "fp32" or (
            world.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32
        )
        vocabulary = sharded.model.config.get_text_config().vocab_size
        planned = rows_per_chunk(LOGITS_PER_CHUNK[world.device.type], vocabulary)
        return Comparison(
            sharded.decoder,
            world.device,
            tolerance=_DEVIATIONS * NOISE[sharded.mode] if rounds else FP32_TOLERANCE,
            in_fp8=sharded.mode == "fp8",
            longest=min(Comparison.longest, planned),
            plain=self._plain,
            all_agree=lambda found: bool(world.smallest(int(found))),
        )

    @contextmanager
    def _plain(self) -> Iterator[None]:
        """Undo compiling, recomputing, split rows and our kernels. Experts stay where they are."""
        sharded, rotary = self.sharded, self.sharded.decoder.rotary
        modules = (*sharded.blocks, *(rotary.modules if rotary else ()))
        tuned = {module: vars(module).pop("forward", None) for module in modules}
        try:
            with (
                sharded.evaluating(),
                sharded.decoder.split.undone(),
                own_attention(sharded.model, self.attention),
                own_experts(sharded.blocks),
            ):
                yield
        finally:
            for module, forward in tuned.items():
                if forward:
                    module.forward = forward

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        device, buffers = self.sharded.mesh.world.device, self.sharded.buffers()
        before = {name: buffer.clone() for name, buffer in buffers.items()}
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(0)  # So that all ranks skip the same layers.
            yield
        self.sharded.drop_gradients()  # A model with its own backward pass may have kept some.
        for name, buffer in self.sharded.buffers().items():
            buffer.copy_(before[name])


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Set the modules' dropout rates to zero for a while, since their noise would hide an error."""
    with ExitStack() as undoing:
        for module in model.modules():
            is_dropout = isinstance(module, nn.Dropout)
            for name in ["p"] if is_dropout else [*filter(_DROPOUT_RATE.search, vars(module))]:
                if isinstance(rate := getattr(module, name), float):
                    undoing.callback(setattr, module, name, rate)
                    setattr(module, name, 0.0)
        yield
