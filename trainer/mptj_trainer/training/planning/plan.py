"""A round's plan: the model, still without weights, and the layout in which the ranks hold it."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mptj_api.errors import BadInputError
from mptj_api.protocol.down import Optimisation, Roster
from mptj_api.sizing import search
from mptj_api.sizing.hardware import GIB
from mptj_api.sizing.memory import Choice, Deployment
from mptj_api.spec import Mode
from mptj_trainer.data import Corpus
from mptj_trainer.loop.host_room import HostRoom
from mptj_trainer.model import allocator, precision
from mptj_trainer.model.definition import Origin
from mptj_trainer.model.lora import with_frozen_layers
from mptj_trainer.model.shape import job_shape
from mptj_trainer.model.source.build import PLAIN_BUILD, ModelBuild
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.parallel.weights import Pretrained
from mptj_trainer.ranks.world import World
from mptj_trainer.self_check.fitting import check_rotary
from mptj_trainer.self_check.splitting import RowLayers, find_row_layers
from mptj_trainer.training.planning.markers import Markers
from mptj_trainer.training.start import Start


@dataclass(frozen=True)
class RoundPlan:
    """A model with no weights yet, and how the round will hold it."""

    model: PreTrainedModel
    build: ModelBuild
    deployment: Deployment
    choice: Choice
    row_layers: RowLayers
    expandable_segments: bool
    diverged_in: Mode | None
    earlier: RunState | None
    """The newest saved state of this run, or of the run that it branches from."""
    pretrained: Pretrained | None


@dataclass(frozen=True)
class Planner:
    roster: Roster
    world: World
    origin: Origin
    tokenizer: PreTrainedTokenizerBase
    corpus: Corpus
    start: Start
    newest: RunState | None
    """The newest saved state of this run."""
    has_checkpoints: bool
    is_of_earlier_release: bool

    def plan(self) -> RoundPlan:
        """Define the model and choose what fits. A model that can't fit is never downloaded."""
        spec, start, tokenizer, newest = self.origin.spec, self.start, self.tokenizer, self.newest
        may_expand = Optimisation.EXPANDABLE_SEGMENTS not in self.roster.remedies.without
        expandable = allocator.configure(self.world.device, expandable=may_expand)
        mode, diverged_in = self._mode()
        precision.allow_tf32(spec.precision.tf32)
        earlier = newest or (start.branch_point.newest if start.branch_point else None)
        build, moved = (earlier.build, earlier.bf16_layers) if earlier else (PLAIN_BUILD, [])
        model = self.origin.empty_model(tokenizer, build, begun=bool(newest))
        if not self.is_of_earlier_release:
            check_rotary(model, spec.data, packs_chats=self.corpus.isolated)
        if spec.model.lora:
            build = with_frozen_layers(build, model, spec.model.lora)
        deployment = self._deployment(model, moved, build, mode)
        pretrained = None if earlier or self.has_checkpoints else start.open_pretrained()
        markers = Markers(spec.model, self.world, tokenizer, self.corpus)
        if pretrained:
            build = start.build_for(pretrained, model).but(frozen_layers=build.frozen_layers)
            if build.own_head:
                model = self.origin.empty_model(tokenizer, build, begun=True)  # Checked above.
            build = markers.for_new_run(build, model, pretrained)
            if build.own_head or build.markers:
                deployment = self._deployment(model, moved, build, mode)
        elif not newest and start.branch_point:
            markers.check_branch(build, model, start.open_pretrained)
        (deployment, choice), row_layers = self._choose_layout(deployment, model)
        self._check_host(deployment, choice)
        return RoundPlan(
            model=model,
            build=build,
            deployment=deployment,
            choice=choice,
            row_layers=row_layers,
            expandable_segments=expandable,
            diverged_in=diverged_in,
            earlier=earlier,
            pretrained=pretrained,
        )

    def _check_host(self, job: Deployment, choice: Choice) -> None:
        """Refuse to pin more than a worker has. The kernel would kill it, in every round."""
        if not choice.offloaded_bytes:
            return
        room = HostRoom.of(job, choice, self.world)
        if (spare := self.world.smallest(room.spare_bytes)) >= 0:
            return
        need = room.planned_bytes
        fewer_rows = "lower training.microBatchSize, " * (choice.micro_batch_size > 1)
        message = (
            "The GPUs would run out of memory. With blocks' inputs on the host, a worker needs "
            f"{need / GIB:.0f} GiB, and has {(need + spare) / GIB:.0f}. "
            f"Raise the memory limit, add workers, {fewer_rows}or lower data.sequenceLength."
        )
        # The cause may be an optimisation that is left out on trial, which the policy knows.
        raise torch.OutOfMemoryError(message) if job.without else BadInputError(message)

    def _mode(self) -> tuple[Mode, Mode | None]:
        """Return the mode in force, and the mode that the run left because it diverged, if any."""
        spec = self.origin.spec.precision
        # A job that was created anew has no remedies, so the checkpoint remembers too.
        remembered = self.newest is not None and self.newest.diverged_in == spec.mode
        if mode := self.roster.remedies.precision or (remembered and spec.fallback_mode):
            return mode, spec.mode
        return precision.mode_for(spec, self.world.device), None

    def _deployment(
        self, model: PreTrainedModel, moved: list[str], build: ModelBuild, mode: Mode
    ) -> Deployment:
        shape = job_shape(model, self.origin.spec, moved, build)
        if self.corpus.max_token_id >= shape.vocabulary:
            raise BadInputError(
                f"The data has token {self.corpus.max_token_id}, and the model's vocabulary is "
                f"{shape.vocabulary}. Use the model's own tokenizer or, for a preset, raise "
                "model.config.vocab_size."
            )
        deployment = Deployment(
            spec=self.origin.spec,
            shape=shape,
            mode=mode,
            workers=self.roster.size,
            memory=self.world.device_memory_bytes(),
            device=self.world.device.type,
            packed=self.corpus.isolated,
            without=frozenset(self.roster.remedies.without),
        )
        if refusal := search.refusal(deployment):
            raise BadInputError(refusal)
        return deployment

    def _choose_layout(
        self, job: Deployment, model: PreTrainedModel
    ) -> tuple[search.LayoutPlan, RowLayers]:
        """Choose the layout. The model's layers are examined only if the choice rests on them."""
        plan, layers = search.fastest(job, self.roster.remedies), RowLayers(splits=False)
        if plan.rests_on_layers:
            examine = partial(find_row_layers, self.origin, self.tokenizer)
            layers = self.world.from_lead(RowLayers, examine)
            job = replace(job, shape=layers.applied_to(job.shape, model))
            if refusal := search.refusal(job):
                raise BadInputError(refusal)
            plan = search.fastest(job, self.roster.remedies)
        return plan, layers
