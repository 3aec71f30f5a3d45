"""How evenly each router spreads a step's tokens over its experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mptj_trainer.data import IGNORED
from mptj_trainer.model.balance import Router, counted_positions, experts_per_token
from mptj_trainer.model.decoder import Decoder
from mptj_trainer.model.lora import plain_name


class ExpertLoads:
    """Counts the tokens that each expert gets. It must exist before the blocks are compiled.

    Every training pass leaves its counts, since a hook would give logged steps another graph.
    A recomputed block only writes the same counts again. Measured steps add the passes up.
    """

    def __init__(self, decoder: Decoder, device: torch.device) -> None:
        names = {module: name for name, module in decoder.model.named_modules()}
        routers = decoder.routers
        self._decoder = decoder
        self._names = [plain_name(f"{names[each.module]}.").removesuffix(".") for each in routers]
        self._top_k = experts_per_token(decoder.model.config.get_text_config())
        self._counted = torch.empty(0)
        """For each position of this rank's stretch in the current pass: 1, or 0 for padding."""
        self._of_pass = [torch.zeros(r.experts, dtype=torch.int32, device=device) for r in routers]
        self._of_step = torch.cat(self._of_pass).long()
        decoder.register_forward_pre_hook(self._begin_pass)
        for router, counts in zip(routers, self._of_pass, strict=True):
            router.module.register_forward_hook(partial(self._count, router, counts))

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Measure one step, on all ranks. The reduction is queued behind the step, with no wait."""
        self._of_step = torch.zeros_like(self._of_step)
        with (
            self._decoder.register_forward_pre_hook(self._clear_pass),
            self._decoder.register_forward_hook(self._add_pass),
        ):
            yield
        if dist.get_world_size() > 1:
            dist.all_reduce(self._of_step)

    def read(self) -> dict[str, float]:
        """Wait for the device. Return each router's busiest load, where an even share is 1."""
        parts = self._of_step.cpu().split([len(counts) for counts in self._of_pass])
        return {
            name: int(loads.max()) * len(loads) / int(loads.sum())
            for name, loads in zip(self._names, parts, strict=True)
            if loads.any()
        }

    def _begin_pass(self, decoder: Decoder, arguments: tuple[Any, ...]) -> None:
        if decoder.training:
            targets = decoder.split.padded(arguments[0].targets, IGNORED)
            self._counted = decoder.split.own(counted_positions(targets)).flatten().int()

    def _count(
        self, router: Router, counts: Tensor, module: nn.Module, _inputs: Any, output: Any
    ) -> None:
        if not module.training:
            return
        chosen = router.choices(output, self._top_k)
        if len(chosen) == len(self._counted):  # Otherwise the router does not see the positions.
            ones = self._counted.unsqueeze(-1).expand_as(chosen).flatten()
            counts.copy_(torch.zeros_like(counts).index_add(0, chosen.flatten(), ones))

    def _clear_pass(self, *_: Any) -> None:
        """Clear the counts, or a block that the model skips would show an earlier pass's."""
        torch._foreach_zero_(self._of_pass)

    def _add_pass(self, *_: Any) -> None:
        self._of_step += torch.cat(self._of_pass)
