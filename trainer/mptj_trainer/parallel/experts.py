"""Expert parallelism: neighbouring ranks split each block's experts, and tokens travel to them.

Every rank stores the same rows of the stacked experts as under plain FSDP. The ranks at one place
in their groups form a pool, within which FSDP gathers those rows. So a rank runs experts that are
not consecutive, which only the routing has to know.

How many tokens reach a rank is known only as they travel. So the whole trip is one operator, whose
inputs and outputs have fixed shapes, and whose backward pass makes the trip again. A block then
still has one graph, and what it keeps does not depend on the experts' balance.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mptj_api.sizing.layout import Layout
from mptj_trainer.parallel.overrides import override_forward
from mptj_trainer.ranks.exchanges import EXCHANGES, players


@dataclass(frozen=True)
class _Kind:
    """Modules of experts that differ only in their weights, and so share a graph."""

    template: nn.Module
    """A module of that kind, which believes that it has this rank's experts alone."""
    names: list[str]
    layout: Layout
    held: int
    """The experts that each rank stores, with padding."""

    @property
    def pooled(self) -> int:
        """The experts that each rank runs, with padding."""
        return self.held * self.layout.shards // self.layout.expert

    def seats(self, experts: Tensor) -> Tensor:
        """Return each expert's rank in the group times `pooled`, plus its row on that rank."""
        holder, width = experts // self.held, self.layout.expert
        runner = holder % width
        if places := EXCHANGES.expert_places:
            runner = runner.new_tensor(players(places))[runner]
        return runner * self.pooled + holder // width * self.held + experts % self.held

    def traded(self, stacks: Sequence[Tensor], *, back: bool = False) -> list[Tensor]:
        """Return the stacks of the rank that this one plays in a replay, or hand them `back`."""
        if not (places := EXCHANGES.expert_places):
            return list(stacks)
        own = dist.get_rank(EXCHANGES.experts)
        peers = (places[own], places.index(own))[:: -1 if back else 1]
        arriving, leaving = (
            [self.pooled * (rank == peer) for rank in range(len(places))] for peer in peers
        )
        received = [stack.new_empty(stack.shape) for stack in stacks]
        for theirs, stack in zip(received, stacks, strict=True):
            dist.all_to_all_single(theirs, stack.contiguous(), arriving, leaving, EXCHANGES.experts)
        return received

    def run(self, rows: Tensor, tokens: Tensor, weights: Tensor, *stacks: Tensor) -> Tensor:
        """Return each token's weighted result from the expert in its row of `stacks`."""
        module = copy.copy(self.template)
        vars(module)["_parameters"] = dict(zip(self.names, stacks, strict=True))
        results: Tensor = module.forward(tokens, rows[:, None], weights[:, None])
        return results


_KINDS: dict[str, _Kind] = {}


def spread(module: nn.Module, layout: Layout) -> None:
    """Give a module of stacked experts, on the meta device, the parameters of this rank's pool."""
    stacks = dict(module.named_parameters())
    held = math.ceil(len(next(iter(stacks.values()))) / layout.shards)
    kind = _Kind(copy.copy(module), list(stacks), layout, held)
    vars(kind.template)["num_experts"] = kind.pooled
    settings = {name: each for name, each in vars(module).items() if isinstance(each, int | float)}
    name = f"{type(module).__name__} {settings} {[(*stack.shape,) for stack in stacks.values()]}"
    _KINDS[name] = kind
    for key, stack in stacks.items():
        pooled = stack.new_empty(kind.pooled, *stack.shape[1:])
        module.register_parameter(key, nn.Parameter(pooled, stack.requires_grad))
    vars(module)["spread_kind"] = name
    override_forward(module, _forward)


def _forward(
    module: Any,
    _own_forward: object,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    kind = module.spread_kind
    stacks = [getattr(module, name) for name in _KINDS[kind].names]
    output: Tensor = _visit(hidden_states, top_k_index, top_k_weights, stacks, kind)
    return output


class _Trip:
    """The way of each token's copies to their experts, and back.

    No token is dropped, but padding stays behind: all of it would choose the same few experts.
    """

    def __init__(self, kind: _Kind, chosen: Tensor) -> None:
        self._shape, width = chosen.shape, kind.layout.expert
        assert EXCHANGES.needed is not None
        nowhere = width * kind.pooled
        seats = kind.seats(chosen.long()).where(EXCHANGES.needed[:, None], nowhere)
        seats, order = seats.flatten().sort(stable=True)
        leaving = seats.new_zeros(nowhere + 1).index_add_(0, seats, torch.ones_like(seats))[:-1]
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=EXCHANGES.experts)
        self._leaving, self._arriving = self._count(leaving, arriving, width)
        self._order = order[: sum(self._leaving)]
        rows = torch.arange(len(arriving), device=chosen.device) % kind.pooled
        rows = rows.repeat_interleave(arriving, output_size=sum(self._arriving))
        self.rows = nn.functional.pad(rows, (0, 1))
        """The expert of each copy that arrives, and of an idle one: transformers needs a token."""

    def _count(self, leaving: Tensor, arriving: Tensor, width: int) -> list[list[int]]:
        """Return the copies that go to each rank, and that come from each. The host waits here."""
        return torch.stack([leaving, arriving]).view(2, width, -1).sum(2).tolist()

    def send_tokens(self, tokens: Tensor) -> Tensor:
        EXCHANGES.note(tokens)
        return self._send(tokens[self._order // self._shape[1]])

    def send_weights(self, weights: Tensor) -> Tensor:
        return self._send(weights.flatten()[self._order])

    def bring_back(self, results: Tensor) -> Tensor:
        """Return what the experts made of the copies, by token and choice."""
        EXCHANGES.note(results[:-1])
        back = results.new_empty(len(self._order), *results.shape[1:])
        sizes = self._leaving, self._arriving
        dist.all_to_all_single(back, results[:-1].contiguous(), *sizes, group=EXCHANGES.experts)
        in_order = back.new_zeros(self._shape.numel(), *back.shape[1:])
        return torch.unflatten(in_order.index_copy_(0, self._order, back), 0, self._shape)

    def _send(self, copies: Tensor) -> Tensor:
        arrived = copies.new_empty(len(self.rows), *copies.shape[1:])
        arrived[-1].zero_()
        sizes = self._arriving, self._leaving
        dist.all_to_all_single(arrived[:-1], copies, *sizes, group=EXCHANGES.experts)
        return arrived


# By its name, selective recomputation knows this for a product, and keeps the result.
@torch.library.custom_op("mptj::grouped_mm_on_peers", mutates_args=())
def _visit(
    hidden: Tensor, chosen: Tensor, weights: Tensor, stacks: list[Tensor], kind: str
) -> Tensor:
    """Return the weighted sum of each token's experts, on whichever ranks those are."""
    with EXCHANGES.waiting(), torch.no_grad():  # A rank with popular experts is no straggler.
        trip, stacks = _Trip(_KINDS[kind], chosen), _KINDS[kind].traded(stacks)
        arrived = trip.send_tokens(hidden), trip.send_weights(weights)
        return trip.bring_back(_KINDS[kind].run(trip.rows, *arrived, *stacks)).sum(1)


@torch.library.custom_op("mptj::grouped_mm_on_peers_backward", mutates_args=())
def _visit_backward(
    gradient: Tensor,
    hidden: Tensor,
    chosen: Tensor,
    weights: Tensor,
    stacks: list[Tensor],
    kind: str,
    trains: bool,
) -> list[Tensor]:
    """Return the gradients of `hidden`, of `weights` and, if they train, of the stacks."""
    trip, stacks = _Trip(_KINDS[kind], chosen), _KINDS[kind].traded(stacks)
    trained, frozen = (stacks, []) if trains else ([], stacks)
    pull_back = torch.func.vjp(
        lambda *inputs: _KINDS[kind].run(trip.rows, *inputs, *frozen),
        trip.send_tokens(hidden),
        trip.send_weights(weights),
        *trained,
    )[1]
    found = pull_back(trip.send_tokens(gradient), retain_graph=False, create_graph=False)
    del pull_back
    of_tokens, of_weights, *of_stacks = found
    of_stacks = _KINDS[kind].traded([each.contiguous() for each in of_stacks], back=True)
    return [trip.bring_back(of_tokens).sum(1), trip.bring_back(of_weights), *of_stacks]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, stacks, ctx.kind = inputs
    ctx.trains = any(stack.requires_grad for stack in stacks)
    ctx.save_for_backward(*tensors, *stacks)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    hidden, chosen, weights, *stacks = ctx.saved_tensors
    found = _visit_backward(gradient, hidden, chosen, weights, stacks, ctx.kind, ctx.trains)
    return found[0], None, found[1], found[2:] or [None] * len(stacks), None


def _shapes_of_gradients(
    _gradient: Tensor,
    hidden: Tensor,
    _chosen: Tensor,
    weights: Tensor,
    stacks: list[Tensor],
    _kind: str,
    trains: bool,
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (hidden, weights, *(stacks if trains else ()))]


_visit.register_fake(lambda hidden, *_: hidden.new_empty(hidden.shape))
_visit.register_autograd(_gradients, setup_context=_keep_inputs)
_visit_backward.register_fake(_shapes_of_gradients)
