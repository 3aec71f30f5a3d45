"""Comparing one pass on the trainer's path with the plain model on each of its samples alone."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mptj_trainer.data import IGNORED
from mptj_trainer.model.decoder import Decoder, Pass
from mptj_trainer.objectives.cross_entropy import cross_entropy

FP32_TOLERANCE = 2e-3
"""In nats, for one position's loss where no product is rounded to fewer digits."""
_DEVIATIONS = 4
"""By Chebyshev's inequality, noise of any distribution passes this at 1 position in 16 at most."""
_WRONG_SHARE = 0.25
_LEAST_WRONG = 4
"""A sample differs if this share of its positions do, and so many. A near tie between two experts
can go either way, and moves a single position by much."""
_TRIES = 8
"""For a model that draws random numbers in training. A dropped layer moves all losses of one try,
but will hardly spoil each of so many tries of ours, and none of the plain model's."""

Losses = Callable[[Decoder, Pass], tuple[Tensor, Tensor]]
"""Returns a pass's summed loss, to differentiate, and the loss at each position."""


class Difference(Enum):
    """How a pass departs from the plain model. Each value completes "In this model, ..."."""

    LATER_TOKENS = "a position sees the tokens after it"
    OTHER_SAMPLES = "a sample sees the others that are computed with it"
    LOSS = "a sample's loss among others, or before padding, is not its loss alone"


class _Sample(NamedTuple):
    row: int
    start: int
    cut: int
    """The positions before this one have targets. The rest of the sample must have no effect."""
    end: int


def own_losses(decoder: Decoder, batch: Pass) -> tuple[Tensor, Tensor]:
    """Return the losses by the model's own forward pass."""
    losses = cross_entropy(decoder.logits(batch), decoder.split.own(batch.targets))
    return losses.sum(), losses


@dataclass(frozen=True)
class Comparison:
    decoder: Decoder
    device: torch.device
    losses: Losses = own_losses
    tolerance: float = FP32_TOLERANCE
    """In nats. It is widened for a model whose own noise is measured to be larger."""
    in_fp8: bool = False
    longest: int = 1024
    """The most losses of a sample to compare, since the plain model holds all their logits."""
    plain: Callable[[], AbstractContextManager[object]] = nullcontext
    """Within this context, the model computes as transformers built it."""
    all_agree: Callable[[bool], bool] = bool
    """Whether all ranks found the same. They have the same rows, and must run the same passes."""

    def difference(self, batch: Pass) -> Difference | None:
        """Return how a pass, given on the host, departs from the plain model, if it does."""
        # A sample's last target chooses its LongRoPE factors, so none may lie past those compared.
        most = self.longest if self.decoder.rotary else batch.inputs.size(1)
        if not (samples := _choose_samples(batch, most)):
            return None
        targets = torch.full_like(batch.targets, IGNORED)
        for row, start, cut, _ in samples:
            targets[row, start:cut] = batch.inputs[row, start + 1 : cut + 1]
        batch = batch._replace(targets=targets)
        ours, reached = self._trace(batch)
        if self._has_any(reached) and self._adds_own_loss(batch):
            with _in_mode(self.decoder, training=False):
                _, reached = self._trace(batch)
        if reached is None:
            if self._later_tokens_count(batch, samples):
                return Difference.LATER_TOKENS
        elif self._has_any(reached):
            for row, _, cut, end in samples:
                reached[row, cut:end] = False
            return Difference.OTHER_SAMPLES if self._has_any(reached) else Difference.LATER_TOKENS
        return Difference.LOSS if self._losses_differ(batch, samples, ours) else None

    def has_gradients(self, batch: Pass) -> bool:
        """Whether gradients can be read at the input embeddings, which alone rules out a leak."""
        return self._trace(batch)[1] is not None

    def _has_any(self, reached: Tensor | None) -> bool:
        return reached is not None and self.all_agree(bool(reached.any()))

    def _adds_own_loss(self, batch: Pass) -> bool:
        """Whether gradients flow in training while our loss has no weight, as a router's may."""
        return self.decoder.training and self._has_any(self._trace(batch, weight=0)[1])

    def _later_tokens_count(self, batch: Pass, samples: list[_Sample]) -> bool:
        """Whether each sample's last loss moves when the tokens after that position change.

        This stands in for the gradient. In FP8 it can't, since all tokens share their scales.
        """
        if self.in_fp8:
            return False
        changed = batch.inputs.clone()
        for row, _, cut, end in samples:
            changed[row, cut:end] = (changed[row, cut:end] - 1).abs()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            before, _ = self._trace(batch)
        moved = (self._trace(batch._replace(inputs=changed))[0] - before).abs() > self.tolerance
        return self.all_agree(all(moved[row, cut - 1] for row, _, cut, _ in samples))

    def _losses_differ(self, batch: Pass, samples: list[_Sample], ours: Tensor) -> bool:
        """Whether some sample's first losses differ from the plain model's by more than noise."""
        firsts = (each._replace(cut=min(each.cut, each.start + self.longest)) for each in samples)
        return any(self._sample_differs(batch, sample, ours) for sample in firsts)

    def _sample_differs(self, batch: Pass, sample: _Sample, ours: Tensor) -> bool:
        """Whether a sample's losses differ from those at inference by more than noise.

        The noise is measured only if they pass the tolerance. It is how far the plain model
        disagrees with itself, by chance and by the last digit of its inputs, and in FP8 how far the
        scales of a whole pass move the losses. Every try is in the mode that is being checked.
        """
        row, start, cut, _ = sample
        tokens, own = batch.inputs[row, start : cut + 1], ours[row, start:cut]
        plain, training = self._alone(tokens, training=False), self.decoder.training

        def beyond(losses: Tensor, noise: float) -> bool:
            limit = max(self.tolerance, _DEVIATIONS * noise)
            count = int(((losses - plain).nan_to_num(0, 0, 0).abs() > limit).sum())
            return self.all_agree(count >= max(_LEAST_WRONG, _WRONG_SHARE * len(losses)))

        if not beyond(own, 0):
            return False
        scales = chance = 0.0
        if self.in_fp8:  # With the sample's own tokens all around it, its scales are its own.
            places = torch.arange(batch.inputs.size(1)) - start
            copies = tokens[places % len(tokens)].expand_as(batch.inputs).contiguous()
            scales = _distance(own, self._trace(batch._replace(inputs=copies))[0][row, start:cut])
        generators = _generator_states(self.device)
        first = self._alone(tokens, training=training)
        is_random = self.all_agree(_generator_states(self.device) != generators)
        for tried in range(_TRIES if is_random else 1):
            if tried:
                own = self._trace(batch)[0][row, start:cut]
            with self._changing_embeddings(self._with_rounding_error):
                chance = max(chance, _distance(first, self._alone(tokens, training=training)))
            if not beyond(own, chance + scales):
                return False
        return True

    def _trace(self, batch: Pass, weight: float = 1) -> tuple[Tensor, Tensor | None]:
        """Return each position's loss, and the positions with no target that get a gradient.

        Such a gradient is exactly zero in any precision, unless the position has an effect. The
        positions are None if the model does not call its embedding module on the rows as they are.
        No parameter's gradient is kept. Values that overflow are left to training.
        """
        anchor = torch.zeros((), device=self.device, requires_grad=True)
        split, (rows, length) = self.decoder.split, batch.inputs.shape
        peaks: list[Tensor] = []

        def of_whole_rows(figures: Tensor) -> Tensor:
            return split.whole(figures.detach().view(rows, -1))[:, :length].cpu()

        def note(gradient: Tensor) -> None:
            peaks.append(torch.linalg.vector_norm(gradient, torch.inf, dim=-1))

        def watch(embedded: Tensor) -> Tensor:
            watched = embedded.detach() + anchor
            if watched.shape[:-1] == (rows, math.ceil(length / split.width)):
                watched.register_hook(note)
            return watched

        with torch.enable_grad(), self._changing_embeddings(watch):
            total, losses = self._call(batch, self.losses)
            if total.requires_grad:
                torch.autograd.grad(total * weight, anchor, allow_unused=True)
        by_position = of_whole_rows(losses)
        if not peaks:
            return by_position, None
        found = torch.stack([*map(of_whole_rows, peaks)])
        return by_position, ((found > 0) & found.isfinite()).any(0) & (batch.targets == IGNORED)

    def _alone(self, tokens: Tensor, *, training: bool) -> Tensor:
        targets = torch.cat([tokens[1:], torch.tensor([IGNORED])])
        with _in_mode(self.decoder, training=self.decoder.training), self.plain(), torch.no_grad():
            self.decoder.train(training)
            _, losses = self._call(Pass(tokens[None], targets[None], None), own_losses)
        return losses[:-1].cpu()

    def _call(self, batch: Pass, losses: Losses) -> tuple[Tensor, Tensor]:
        inputs, targets = batch.inputs.to(self.device), batch.targets.to(self.device)
        positions = None if batch.positions is None else batch.positions.to(self.device)
        if self.decoder.balancer:  # Its loss spans a row, and so gets no weight here.
            self.decoder.balancer.begin_pass(self.decoder.split.padded(targets, IGNORED), 0.0)
        both: tuple[Tensor, Tensor] = self.decoder(Pass(inputs, targets, positions), losses)
        return both

    def _with_rounding_error(self, values: Tensor) -> Tensor:
        last_digit = torch.finfo(torch.float8_e4m3fn if self.in_fp8 else values.dtype).eps
        return values + values * torch.randn_like(values) * (last_digit / 2)

    def _changing_embeddings(
        self, change: Callable[[Tensor], Tensor]
    ) -> AbstractContextManager[object]:
        layer = self.decoder.model.get_input_embeddings()
        hook: AbstractContextManager[object] = layer.register_forward_hook(partial(_apply, change))
        return hook


def _apply(change: Callable[[Tensor], Tensor], _layer: nn.Module, _inputs: Any, output: Any) -> Any:
    return change(output) if isinstance(output, Tensor) else output


def _generator_states(device: torch.device) -> list[object]:
    """Return the states of the random generators that a forward pass may draw from."""
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [random.getstate(), *(state.tolist() for state in (torch.get_rng_state(), *on_gpu))]


def _distance(one: Tensor, other: Tensor) -> float:
    return float((one - other).square().nanmean().sqrt())


@contextmanager
def _in_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    before = module.training
    module.train(training)
    try:
        yield
    finally:
        module.train(before)


def _choose_samples(batch: Pass, longest: int) -> list[_Sample]:
    """Return a pass's longest sample, and its last. Those that follow another one come first."""
    samples = []
    for row, targets in enumerate(batch.targets):
        opens = [0] if batch.positions is None else (batch.positions[row] == 0).nonzero()[:, 0]
        starts = [int(start) for start in opens]
        for start, end in zip(starts, [*starts[1:], len(targets)], strict=True):
            trained = (targets[start:end] != IGNORED).nonzero()
            if len(trained) and (length := int(trained[-1]) + 1) > 1:
                samples.append(_Sample(row, start, start + min(3 * length // 4, longest), end))
    samples = [sample for sample in samples if sample.start] or samples
    by_length = sorted(samples, key=lambda sample: sample.start - sample.cut)
    return list(dict.fromkeys([*by_length[:1], *samples[-1:]]))
