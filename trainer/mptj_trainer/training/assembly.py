"""Putting a round together: plan its memory, shard the model, restore its state, and tune it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from mptj_api.protocol.down import Assignment, Optimisation, Roster
from mptj_api.protocol.figures import Setup
from mptj_api.protocol.up import Activity
from mptj_api.sizing import hardware, search
from mptj_api.sizing.cost import pass_seconds, step_traffic
from mptj_api.sizing.memory import LOGITS_PER_CHUNK, Deployment
from mptj_api.sizing.shape import Shape
from mptj_api.spec import JobSpec
from mptj_trainer.data import Corpus
from mptj_trainer.loop.best import Best
from mptj_trainer.loop.cadence import Cadence
from mptj_trainer.loop.evaluation import Evaluator, with_last_evaluation
from mptj_trainer.loop.host_room import HostRoom
from mptj_trainer.loop.journal import Journal
from mptj_trainer.loop.loop import Loop
from mptj_trainer.loop.profiling import Profiler
from mptj_trainer.loop.reporting import Reporting
from mptj_trainer.loop.saving import Saving
from mptj_trainer.loop.snapshots import Snapshots
from mptj_trainer.loop.steps import Steps
from mptj_trainer.loop.vote import Votes
from mptj_trainer.model.attention import choose_attention, prefer_cudnn, suits_cudnn
from mptj_trainer.model.conversion import convert
from mptj_trainer.model.definition import Origin
from mptj_trainer.model.fp8.experts import has_fp8_experts
from mptj_trainer.model.rotary import RotaryBySample
from mptj_trainer.model.source.rope import rescales_with_length
from mptj_trainer.objectives.next_token import NextToken
from mptj_trainer.optimizers.adamw import AdamW
from mptj_trainer.optimizers.base import Optimizer
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.output.checkpoints.checkpointer import Candidate, Checkpointer
from mptj_trainer.output.fence import Fence
from mptj_trainer.output.snapshots.recall import Recalled
from mptj_trainer.parallel.context import split_rows
from mptj_trainer.parallel.long_rows import report_each_block
from mptj_trainer.parallel.mesh import Mesh
from mptj_trainer.parallel.sharding import ShardedModel, shard
from mptj_trainer.ranks.world import World
from mptj_trainer.self_check.architecture import MixedChatsError
from mptj_trainer.self_check.fitting import fit_head_and_routers
from mptj_trainer.self_check.layouts import LayoutCheck
from mptj_trainer.self_check.real_model import SelfCheck
from mptj_trainer.snapshot_buffers.buffers import SnapshotBuffers
from mptj_trainer.step.buckets import TILE, Buckets, buckets_for
from mptj_trainer.step.feed import Feed
from mptj_trainer.step.first_passes import FirstPasses
from mptj_trainer.step.layer_watch import LayerWatch
from mptj_trainer.step.queue import StepQueue
from mptj_trainer.step.stepper import Stepper
from mptj_trainer.step.suspects.replay import Replayer
from mptj_trainer.step.suspects.step_reports import StepReports
from mptj_trainer.training.planning.plan import Planner, RoundPlan
from mptj_trainer.training.start import Start

_LONG_PASS_SECONDS = 30


@dataclass(frozen=True)
class _Restored:
    state: RunState
    optimizer: Optimizer
    checkpointer: Checkpointer
    from_snapshot: bool
    last_logged_step: int


@dataclass(frozen=True)
class Assembly:
    assignment: Assignment
    roster: Roster
    world: World
    fence: Fence
    origin: Origin
    tokenizer: PreTrainedTokenizerBase
    corpus: Corpus
    total_steps: int
    candidates: list[Candidate]
    recalled: Recalled
    buffers: SnapshotBuffers | None
    chats_may_mix: bool
    """No tiny model could tell whether chats can share a row, so the real one has to."""
    is_of_earlier_release: bool
    """Such a run is never checked, and keeps the rotary factors that its padding gave it."""

    def build(self) -> tuple[ShardedModel, Setup, Loop]:
        """Return the model at the step that the round goes on from, its setup, and its loop."""
        self.world.channel.begin(Activity.LOADING)
        plan = Planner(
            roster=self.roster,
            world=self.world,
            origin=self.origin,
            tokenizer=self.tokenizer,
            corpus=self.corpus,
            start=self._start,
            newest=self._newest,
            has_checkpoints=bool(self.candidates),
            is_of_earlier_release=self.is_of_earlier_release,
        ).plan()
        sharded = self._shard(plan)
        seconds = pass_seconds(plan.deployment, plan.choice)
        self.world.channel.send(pass_seconds=seconds)
        if seconds > _LONG_PASS_SECONDS:
            report_each_block(sharded.blocks, self.world.channel.tick)
        restored = self._restore(plan, sharded)
        if not self.is_of_earlier_release:
            length = self._spec.data.sequence_length
            sharded.decoder.rotary = RotaryBySample.of(sharded.model, length)
        if not self._spec.model.preset:  # A Llama's logits are known, and it has no routers.
            fit_head_and_routers(sharded, plan.build)
        check = SelfCheck(sharded, sharded.model.config._attn_implementation)
        if self.chats_may_mix and self.corpus.isolated and not check.shares_rows():
            raise MixedChatsError
        setup = self._tune(plan, sharded, restored)
        return sharded, setup, self._loop(plan, sharded, restored, setup, check)

    def _shard(self, plan: RoundPlan) -> ShardedModel:
        spec, layout = self._spec, plan.deployment.layout
        gathers = layout.shards > 1 and not spec.sharding.cpu_offload
        in_fp8 = gathers and self._may_use(Optimisation.FP8_ALL_GATHER)
        converted = convert(
            plan.model,
            spec,
            mode=plan.deployment.mode,
            build=plan.build,
            device=self.world.device,
            gather_fp8_over=layout.shards if in_fp8 else None,
            # No self-check would guard the kernel in an earlier release's run.
            fp8_experts=self._may_use(Optimisation.FP8_EXPERTS) and not self.is_of_earlier_release,
            note=self.world.note,
        )
        return shard(converted, spec, Mesh(self.world, layout))

    def _restore(self, plan: RoundPlan, sharded: ShardedModel) -> _Restored:
        """Fill the weights and the optimizer from a snapshot, a checkpoint, or the run's source."""
        start, keep = self._start, self._spec.output.keep_checkpoints
        if plan.earlier:
            start.load_base(sharded, plan.earlier)
        optimizer = AdamW(sharded, self._spec.training, plan.build)
        checkpointer = Checkpointer(self.world, self.fence, sharded, optimizer.state, keep)
        in_memory = checkpointer.resume_from_memory(self.recalled.candidates, self.candidates)
        if in_memory or self.candidates:
            state = start.resume(checkpointer)
            if not in_memory:  # The checkpoint has proved whole, and the next may need the room.
                checkpointer.prune()
        else:
            for part in optimizer.state().values():  # A snapshot's load may have failed midway.
                part.local.zero_()
            if start.branch_point:
                state = start.branch(sharded, optimizer, checkpointer)
            else:
                state = start.begin(sharded, plan.pretrained or start.open_pretrained(), plan.build)
        known = self.roster.last_snapshot.step if self.roster.last_snapshot else 0
        lost = max(known, 0 if in_memory else self.recalled.newest_step)
        start.tell_of_lost_snapshot(lost, state.step, in_memory=in_memory)
        last_logged = state.step
        if start.was_cut_short(state):
            state, last_logged = start.as_last_step(state), state.step - 1
        optimizer.set_updates_so_far(state.updates)
        sharded.after_update()
        state = state.but(diverged_in=plan.diverged_in)
        return _Restored(state, optimizer, checkpointer, in_memory, last_logged)

    def _tune(self, plan: RoundPlan, sharded: ShardedModel, restored: _Restored) -> Setup:
        """Make the model's blocks fast, and return what the round will run with."""
        model, deployment, choice = sharded.model, plan.deployment, plan.choice
        choose_attention(model, deployment.attention, packed=deployment.packed)
        layout = deployment.layout
        lengths = [self._spec.data.sequence_length, *([] if self._spec.data.packing else [TILE])]
        padded = (layout.context * layout.stretch(length) for length in lengths)
        cudnn = sharded.mode != "fp32" and all(suits_cudnn(model, each) for each in padded)
        cudnn &= self._may_use(Optimisation.CUDNN_ATTENTION)
        if layout.context > 1:
            whole_row = plan.row_layers.whole_row
            split_rows(sharded.decoder, layout.context, self.world.device, whole_row)
            sharded.play(sharded.mesh)
        sharded.tune(choice, plan.row_layers.mlps, compiled=deployment.compiled)
        in_use = {
            Optimisation.COMPILE: deployment.compiled,
            Optimisation.CUDNN_ATTENTION: prefer_cudnn(self.world.device, allowed=cudnn),
            Optimisation.FLEX_ATTENTION: deployment.attention == "flex",
            Optimisation.FP8_ALL_GATHER: sharded.gathers_fp8,
            Optimisation.FP8_EXPERTS: has_fp8_experts(sharded.blocks),
            **self._optional_axes(deployment),
            Optimisation.EXPANDABLE_SEGMENTS: plan.expandable_segments,
        }
        return Setup(
            precision=sharded.mode,
            micro_batch_size=choice.micro_batch_size,
            activation_checkpointing=choice.checkpointing,
            recomputed_blocks=choice.recomputed_blocks,
            resumed_from_step=restored.state.step,
            total_steps=self.total_steps,
            optimisations=[name for name, used in in_use.items() if used],
            from_snapshot=restored.from_snapshot,
            layout=layout.widths,
            tiled_mlps=choice.tiled or None,
            offloaded_blocks=choice.offloaded_blocks or None,
            planned_bytes=choice.footprint.reserved,
            least_bytes=search.least_bytes(deployment),
            sent_bytes=round(step_traffic(deployment, choice).of_worker),
        )

    def _optional_axes(self, job: Deployment) -> dict[Optimisation, bool]:
        """Return which axes are in use, and could be left out if they fail."""
        asked, remedies = self._spec.sharding, self.roster.remedies
        chosen = {
            Optimisation.CONTEXT_PARALLEL: job.context > 1 and not asked.context_parallel,
            Optimisation.EXPERT_PARALLEL: job.expert > 1 and not asked.expert_parallel,
        }
        return {
            axis: used and search.can_do_without(job, axis, remedies)
            for axis, used in chosen.items()
        }

    def _loop(
        self,
        plan: RoundPlan,
        sharded: ShardedModel,
        restored: _Restored,
        setup: Setup,
        check: SelfCheck,
    ) -> Loop:
        """Open the history, start the snapshots, and make the loop that writes to both."""
        spec, world, corpus, output = self._spec, self.world, self.corpus, self.fence.guarded
        training, total, checkpointer = spec.training, self.total_steps, restored.checkpointer
        compiled, micro_batch_size = plan.deployment.compiled, plan.choice.micro_batch_size
        journal = Journal(world, self.fence, restored.last_logged_step, checkpointer.resumed)
        state = with_last_evaluation(restored.state, journal.found)
        snapshots = self._start_snapshots(plan, restored, state, journal)

        compiler = sharded.compile if compiled else None
        objective = NextToken(LOGITS_PER_CHUNK[world.device.type], compiler)
        stepper = Stepper(
            sharded,
            objective,
            restored.optimizer,
            max_grad_norm=training.max_grad_norm,
            before_update=snapshots.before_update,
        )
        adaptive = spec.precision.fp8_settings.adaptive
        layers = LayerWatch(sharded, state, adaptive=adaptive, compiled=compiled)
        feed, replayer = Feed(corpus.train, objective, sharded.mesh, micro_batch_size), None
        if training.spikes != "ignore":
            replayer = Replayer(
                world=world,
                sharded=sharded,
                stepper=stepper,
                feed=feed,
                reports=StepReports(world, output, corpus.train, self.tokenizer),
                measuring=layers.measuring,
                compiled=compiled,
                skips_spikes=training.spikes == "skip",
            )
        queue = StepQueue(spec, total, sharded, stepper, layers, replayer)
        first_passes = FirstPasses(sharded.decoder, world, layers, compiled=compiled)
        buckets = self._buckets(sharded, micro_batch_size)
        rows_of = partial(self._rows_of, state)
        self_check = LayoutCheck(
            check, setup, feed, buckets, first_passes, rows_of, is_exempt=self.is_of_earlier_release
        )
        steps = Steps(spec, world, state, queue, first_passes, journal)
        cadence = Cadence(spec, world, checkpointer, total, has_eval_data=corpus.eval is not None)
        votes = Votes(world, steps, cadence, buckets)
        eval_feeds = {name: replace(feed, rows=rows) for name, rows in corpus.evals.items()}
        evaluator = Evaluator(sharded, stepper, eval_feeds, votes, first_passes)
        best, peak = Best(is_kept=bool(spec.output.keep_best)), self._peak(plan.deployment.shape)
        return Loop(
            world=world,
            shares_of=partial(feed.for_steps, rows_of=rows_of),
            votes=votes,
            steps=steps,
            cadence=cadence,
            saving=Saving(world, steps, cadence, checkpointer, snapshots, journal, best),
            reporting=Reporting(
                training, world, corpus, steps, cadence, evaluator, journal, best, peak
            ),
            profiler=Profiler(training.profile, world, output),
            self_check=self_check.checked,
        )

    def _buckets(self, sharded: ShardedModel, micro_batch_size: int) -> Buckets:
        config, length = sharded.model.config, self._spec.data.sequence_length
        if rescales_with_length(config, length) and not sharded.decoder.rotary:
            return Buckets()  # A shorter pass would change the results.
        return buckets_for(self._spec, config, sharded.mesh.layout, micro_batch_size)

    @property
    def _spec(self) -> JobSpec:
        return self.origin.spec

    @cached_property
    def _start(self) -> Start:
        job = self.assignment.uid
        return Start(job, self.world, self.fence, self.origin, self.total_steps, self.candidates)

    @property
    def _newest(self) -> RunState | None:
        candidates = (*self.recalled.candidates, *self.candidates)
        return next((each.manifest.state for each in candidates if each.manifest), None)

    def _start_snapshots(
        self, plan: RoundPlan, restored: _Restored, state: RunState, journal: Journal
    ) -> Snapshots:
        """Start the snapshots or, where they are off, give their memory to the staging."""
        world, checkpointer = self.world, restored.checkpointer
        shards = plan.deployment.layout.shards
        room = HostRoom.of(plan.deployment, plan.choice, world)
        snapshots = Snapshots(world, self.roster, self.buffers, checkpointer, shards, room)
        snapshots.start(wanted=self._spec.recovery.snapshots, fence=self.fence.mark.number)
        if not snapshots.on:
            if restored.from_snapshot and state.step > checkpointer.last_step:
                world.confirm()
                checkpointer.save(state, journal.flush)
                checkpointer.wait()
            snapshots.release()
            if not self.roster.remedies.unstaged_saves:
                world.meet()  # The snapshots' memory is free.
                checkpointer.stage()
        return snapshots

    def _rows_of(self, state: RunState, step: int) -> NDArray[np.int64]:
        training = self._spec.training
        size, epochs = training.batch_size, training.epochs
        return self.corpus.step_rows(
            seed=training.seed,
            step=step,
            batch_size=size,
            epochs=epochs,
            earlier_rows=state.earlier_rows or (),
        )

    def _may_use(self, optimisation: Optimisation) -> bool:
        return optimisation not in self.roster.remedies.without

    def _peak(self, shape: Shape) -> float | None:
        """Return the tokens a second at an MFU of 1, if the device is known."""
        if self.world.device.type == "cpu":
            return None
        own = [self.assignment.gpu] if self.assignment.gpu else []
        gpu = hardware.identify(torch.cuda.get_device_name(self.world.device), own)
        gpu = gpu or next((entry for entry in own if not entry.device_pattern), None)
        if gpu is None or gpu.bf16_tflops is None:
            return None
        flops = shape.flops_per_token(self._spec.data.sequence_length)
        return self.world.size * gpu.bf16_tflops * 1e12 / flops
