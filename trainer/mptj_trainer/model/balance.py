"""The load-balancing loss of a mixture of experts.

It is Switch Transformer's, taken within each row as DeepSeek does. A row's share of it depends on
that row alone, so neither the ranks nor the micro-batch can change it, and it needs no state.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from mptj_api.errors import BadInputError
from mptj_trainer.data import IGNORED
from mptj_trainer.model.row_split import RowSplit
from mptj_trainer.model.source.overrides import BALANCE_FIELD

DEFAULT_COEFFICIENT = 0.001
"""That of nearly every config in transformers that has one."""
_COEFFICIENT_FIELDS = (BALANCE_FIELD, "aux_loss_coef", "aux_loss_alpha")


def _copies(loss: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]  # Models change them in place.


_with_loss = torch.library.custom_op("mptj::with_loss", _copies, mutates_args=())
"""An operator that passes tensors on, and differentiates a loss along with them.

So the loss need not leave its block, which may be compiled or recomputed. An `autograd.Function`
would do as much, but AOTAutograd caches no graph that has one.
"""
_with_loss.register_fake(_copies)
_with_loss.register_autograd(
    lambda _ctx, grads: (grads[0].new_ones((), dtype=torch.float32), grads)
)


@dataclass(frozen=True)
class Router:
    """A module that sends tokens to experts, and where in its output it tells how."""

    module: nn.Module
    experts: int
    scores_at: int
    has_logits: bool
    """Otherwise its scores are probabilities already."""
    choices_at: int | None

    def choices(self, output: Any, top_k: int) -> Tensor:
        """Return each token's experts from the router's output, as tokens by choices."""
        parts = _parts(output)
        scores = parts[self.scores_at].detach().reshape(-1, self.experts)
        if self.choices_at is None:
            best: Tensor = scores.topk(top_k).indices
            return best
        # The router may add a bias, or choose within groups.
        chosen: Tensor = parts[self.choices_at].reshape(len(scores), -1)
        return chosen.long()


def is_of_experts(name: str, module: nn.Module) -> bool:
    return "expert" in f"{name} {type(module).__name__}".lower()


def _count_experts(parent: nn.Module) -> int:
    """Of those that a child holds, in stacked matrices or in a list."""

    def count(module: nn.Module) -> int:
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            return len(module)
        stacks = (p for p in module.parameters() if p.dim() == 3)
        return int(getattr(module, "num_experts", 0) or len(next(stacks, ())))

    holders = (child for name, child in parent.named_children() if is_of_experts(name, child))
    return max(map(count, holders), default=0)


def mixtures(blocks: list[nn.Module]) -> dict[nn.Module, int]:
    """The modules that route tokens among experts, each with its number of experts."""
    counts = {module: _count_experts(module) for block in blocks for module in block.modules()}
    return {module: count for module, count in counts.items() if count > 1}


def stacked_experts(blocks: list[nn.Module]) -> list[nn.Module]:
    """Return the modules that hold experts in stacks, and run them by transformers' interface."""
    modules = (child for mixture in mixtures(blocks) for child in mixture.children())
    return [
        module
        for module in modules
        if hasattr(module, "has_gate")
        and {len(p) for p in module.parameters()} == {getattr(module, "num_experts", None)}
        and not any("." in name for name, _ in module.named_parameters())
    ]


@contextmanager
def finding_routers(blocks: list[nn.Module]) -> Iterator[list[Router]]:
    """Around a forward pass. A router lies beside experts, and gives a score for each of them.

    transformers does not name the router of every model, nor of one that brings its own code.
    """
    found: dict[nn.Module, Router] = {}

    def look(experts: int, module: nn.Module, _inputs: Any, output: Any) -> None:
        parts = [(at, part) for at, part in enumerate(_parts(output)) if isinstance(part, Tensor)]
        tables = [(at, part) for at, part in parts if part.dim() > 1]
        scores = [(at, t) for at, t in tables if t.is_floating_point() and t.size(-1) == experts]
        if scores:
            at, best = max(scores, key=lambda each: bool((each[1] < 0).any()))  # Logits, if any.
            sum_to_one = bool((best >= 0).all() and (best.float().sum(-1) - 1).abs().max() < 0.02)
            choices = (at for at, table in tables if table.dtype in (torch.int32, torch.int64))
            found[module] = Router(module, experts, at, not sum_to_one, next(choices, None))

    routers: list[Router] = []
    with ExitStack() as hooks:
        for parent, experts in mixtures(blocks).items():
            for name, child in parent.named_children():
                rows = (len(p) for p in child.parameters() if p.dim() == 2)
                if experts in rows and not is_of_experts(name, child):
                    hooks.enter_context(child.register_forward_hook(partial(look, experts)))
        yield routers
    routers += found.values()


def _parts(output: Any) -> list[Any]:
    return list(output) if isinstance(output, tuple) else [output]


def experts_per_token(config: PretrainedConfig) -> int:
    return getattr(config, "num_experts_per_tok", None) or 1


def counted_positions(targets: Tensor) -> Tensor:
    """Return which positions lie up to their row's last target. The rest are as good as padding."""
    return (targets != IGNORED).flip(1).cumsum(1).flip(1) > 0


def coefficient(config: PretrainedConfig) -> float:
    given = (getattr(config, name, None) for name in _COEFFICIENT_FIELDS)
    found = next((value for value in given if value is not None), DEFAULT_COEFFICIENT)
    if not isinstance(found, int | float) or found < 0:
        raise BadInputError(f"model.config.{BALANCE_FIELD} is {found!r}. Set it to 0 or more.")
    return found


class Balancer:
    """Adds the loss's gradient to the backward pass. The loss that is logged stays without it."""

    def __init__(self, config: PretrainedConfig, routers: list[Router], split: RowSplit) -> None:
        self._split = split
        self._per_router = coefficient(config) / len(routers)
        self._top_k = experts_per_token(config)
        self._shares = self._weights = torch.empty(0)
        for router in routers:
            router.module.register_forward_hook(partial(self._after_routing, router))

    def begin_pass(self, targets: Tensor, factor: float) -> None:
        """A row weighs as much as in the cross-entropy, whose sum is multiplied by `factor`."""
        trained, counted = targets != IGNORED, counted_positions(targets)
        shares = counted / counted.sum(1, keepdim=True).clamp(min=1)
        self._shares = self._split.own(shares).unsqueeze(-1)
        self._weights = trained.sum(1) * (factor * self._per_router)

    def _after_routing(self, router: Router, module: nn.Module, _inputs: Any, output: Any) -> Any:
        if not module.training:
            return None
        parts, rows = _parts(output), self._shares.shape[:2]
        scores = parts[router.scores_at].float().reshape(*rows, router.experts)
        scores = scores.softmax(-1) if router.has_logits else scores
        chosen = router.choices(output, self._top_k).reshape(*rows, -1)
        loads = (torch.zeros_like(scores).scatter(-1, chosen, 1.0) * self._shares).sum(1)
        loads = self._split.add_up(loads)  # Scores need no sum: the ranks' losses add up.
        losses = router.experts * (loads * (scores * self._shares).sum(1)).sum(-1)
        real = [at for at, p in enumerate(parts) if isinstance(p, Tensor) and p.is_floating_point()]
        loss = (losses * self._weights).sum()
        passed = _with_loss(loss, [parts[at] for at in real])
        for at, part in zip(real, passed, strict=True):
            parts[at] = part
        return tuple(parts) if isinstance(output, tuple) else parts[0]
