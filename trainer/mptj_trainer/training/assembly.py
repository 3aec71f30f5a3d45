"""Putting a round's model together: plan its memory, shard it, give it weights, and tune it."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from mptj_api.errors import BadInputError
from mptj_api.protocol.down import Assignment, Optimisation, Roster
from mptj_api.protocol.figures import Setup
from mptj_api.protocol.up import Activity
from mptj_api.sizing import hardware
from mptj_api.sizing.memory import Choice, Deployment
from mptj_api.sizing.shape import Shape
from mptj_api.spec import JobSpec, Mode
from mptj_trainer.data import Corpus
from mptj_trainer.loop.host_room import HostRoom
from mptj_trainer.loop.journal import Journal
from mptj_trainer.loop.loop import Parts
from mptj_trainer.loop.profiling import Profiler
from mptj_trainer.loop.snapshots import Snapshots
from mptj_trainer.model import allocator, balance, precision
from mptj_trainer.model.attention import choose_attention, prefer_cudnn, suits_cudnn
from mptj_trainer.model.definition import Origin
from mptj_trainer.model.shape import job_shape
from mptj_trainer.model.source.build import PLAIN_BUILD, ModelBuild
from mptj_trainer.optimizers.adamw import Optimizer
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.output.checkpoints.checkpointer import Candidate, Checkpointer
from mptj_trainer.output.fence import Fence
from mptj_trainer.output.snapshots.recall import NOTHING_RECALLED, Recalled
from mptj_trainer.parallel.sharding import ShardedModel, shard_model
from mptj_trainer.ranks.world import World
from mptj_trainer.snapshot_buffers.buffers import SnapshotBuffers
from mptj_trainer.step.layer_watch import LayerWatch
from mptj_trainer.step.stepper import Stepper
from mptj_trainer.training.start import Start


@dataclass(frozen=True)
class Assembly:
    assignment: Assignment
    roster: Roster
    world: World
    fence: Fence
    origin: Origin
    corpus: Corpus
    total_steps: int
    candidates: list[Candidate]
    recalled: Recalled = NOTHING_RECALLED
    buffers: SnapshotBuffers | None = None

    @property
    def _spec(self) -> JobSpec:
        return self.origin.spec

    def build(self, tokenizer: PreTrainedTokenizerBase) -> tuple[Parts, RunState]:
        """All that the loop needs, and the state of the step that it goes on from."""
        world, spec = self.world, self._spec
        world.channel.begin(Activity.LOADING)
        expandable = allocator.configure(
            world.device, expandable=self._may_use(Optimisation.EXPANDABLE_SEGMENTS)
        )
        mode, diverged_in = self._mode()
        precision.allow_tf32(spec.precision.tf32)
        start = Start(
            self.assignment.uid, world, self.fence, self.origin, self.total_steps, self.candidates
        )
        earlier = self._newest or (start.branch_point.newest if start.branch_point else None)
        build = earlier.build if earlier else PLAIN_BUILD
        model = self.origin.empty_model(tokenizer, build)
        moved = earlier.bf16_layers if earlier else []
        deployment = self._deployment(job_shape(model, spec, moved), mode)  # Before any download.
        pretrained = None if earlier or self.candidates else start.open_pretrained()
        if pretrained:
            build = start.build_for(pretrained, model)
            if build.own_head:
                model = self.origin.empty_model(tokenizer, build)
                deployment = self._deployment(job_shape(model, spec, moved), mode)
        choice = deployment.choose(self.roster.remedies)
        in_fp8 = self._may_use(Optimisation.FP8_ALL_GATHER)
        sharded = shard_model(model, spec, mode, world, fp8_all_gather=in_fp8, build=build)
        if earlier:
            start.load_base(sharded, earlier)
        optimizer = Optimizer(sharded, spec.training)
        keep = spec.output.keep_checkpoints
        checkpointer = Checkpointer(world, self.fence, sharded, optimizer, keep)
        in_memory = checkpointer.resume_from_memory(self.recalled.candidates, self.candidates)
        if in_memory or self.candidates:
            state = start.resume(checkpointer)
            if not in_memory:  # The checkpoint has proved whole, and the next may need the room.
                checkpointer.prune()
        elif start.branch_point:
            optimizer.forget()
            state = start.branch(sharded, optimizer, checkpointer)
        else:
            optimizer.forget()
            state = start.begin(sharded, pretrained or start.open_pretrained(), build)
        known = self.roster.last_snapshot.step if self.roster.last_snapshot else 0
        lost = max(known, 0 if in_memory else self.recalled.newest_step)
        start.tell_of_lost_snapshot(lost, state.step, in_memory=in_memory)
        resumed = checkpointer.resumed or Candidate("", None)
        carried = (resumed.manifest and resumed.manifest.history) or ""
        last_logged = state.step
        if start.was_cut_short(state):
            state, last_logged = start.as_last_step(state), state.step - 1
        optimizer.set_updates_so_far(state.updates)
        sharded.after_update()
        self._probe(sharded, build)
        in_use = self._tune(sharded, deployment, choice)
        in_use[Optimisation.EXPANDABLE_SEGMENTS] = expandable
        setup = Setup(
            precision=mode,
            micro_batch_size=choice.micro_batch_size,
            activation_checkpointing=choice.checkpointing,
            recomputed_blocks=choice.recomputed_blocks,
            resumed_from_step=state.step,
            total_steps=self.total_steps,
            optimisations=[name for name, used in in_use.items() if used],
            from_snapshot=in_memory,
        )
        journal = Journal(world, self.fence, last_logged, carried, resumed.fence)
        state = journal.with_last_evaluation(state).but(diverged_in=diverged_in)
        room = HostRoom.of(deployment, choice, world)
        snapshots = self._start_snapshots(checkpointer, sharded, room, resumed)
        if not snapshots.on:
            if in_memory and state.step > checkpointer.last_step:
                world.confirm()
                checkpointer.save(state, journal.flush)
                checkpointer.wait()
            snapshots.release()
            if not self.roster.remedies.unstaged_saves:
                world.meet()  # The snapshots' memory is free.
                checkpointer.stage()
        adaptive = spec.precision.fp8_settings.adaptive
        parts = Parts(
            spec=spec,
            setup=setup,
            world=world,
            corpus=self.corpus,
            sharded=sharded,
            stepper=Stepper(sharded, optimizer, world, snapshots.before_update),
            checkpointer=checkpointer,
            journal=journal,
            profiler=Profiler(spec.training.profile, world, self.fence.guarded),
            compiled=deployment.compiled,
            peak_tokens_per_second=self._peak(deployment.shape),
            snapshots=snapshots,
            layers=LayerWatch(
                sharded, world, state, adaptive=adaptive, compiled=deployment.compiled
            ),
            tokenizer=tokenizer,
            output=self.fence.guarded,
        )
        return parts, state

    @property
    def _newest(self) -> RunState | None:
        candidates = (*self.recalled.candidates, *self.candidates)
        return next((each.manifest.state for each in candidates if each.manifest), None)

    def _start_snapshots(
        self, checkpointer: Checkpointer, sharded: ShardedModel, room: HostRoom, resumed: Candidate
    ) -> Snapshots:
        snapshots = Snapshots(self.world, self.buffers, when_stopped=checkpointer.stage)
        snapshots.start(
            self.roster,
            checkpointer.slices,
            sharded.shards,
            wanted=self._spec.recovery.snapshots,
            fence=self.fence.mark.number,
            resumed=resumed.in_memory.snapshot if resumed.in_memory else None,
            room=room,
        )
        return snapshots

    def _may_use(self, optimisation: Optimisation) -> bool:
        return optimisation not in self.roster.remedies.without

    def _mode(self) -> tuple[Mode, Mode | None]:
        """The mode in force, and the one that the run left because it diverged, if it did."""
        spec, newest = self._spec.precision, self._newest
        # A job that was created anew has no remedies, so the checkpoint remembers too.
        remembered = newest is not None and newest.diverged_in == spec.mode
        if mode := self.roster.remedies.precision or (remembered and spec.fallback_mode):
            return mode, spec.mode
        return precision.mode_for(spec, self.world.device), None

    def _deployment(self, shape: Shape, mode: Mode) -> Deployment:
        if self.corpus.max_token_id >= shape.vocabulary:
            raise BadInputError(
                f"The data has token {self.corpus.max_token_id}, and the model's vocabulary is "
                f"{shape.vocabulary}. Use the model's own tokenizer or, for a preset, raise "
                "model.config.vocab_size."
            )
        memory, device = self.world.device_memory_bytes(), self.world.device.type
        deployment = Deployment(
            *(self._spec, shape, mode, self.roster.size, memory, device),
            packed=self.corpus.isolated,
            without=frozenset(self.roster.remedies.without),
        )
        if shortfall := deployment.shortfall():
            raise BadInputError(shortfall)
        return deployment

    def _probe(self, sharded: ShardedModel, build: ModelBuild) -> None:
        if self._spec.model.preset:
            return  # A Llama's logits and masks are known.
        world, objective = self.world, sharded.objective
        prefer_cudnn(world.device, allowed=False)  # It would plan for this one tiny shape.
        with sharded.evaluating(), balance.finding_routers(sharded.blocks) as routers:
            objective.probe(world.device, packed=self.corpus.isolated)
        if objective.head is None:
            world.note("This model makes its logits its own way, so all are held at once.")
        config = sharded.model.config.get_text_config()
        if not (balance.has_experts(sharded.blocks) and balance.coefficient(config)):
            return
        if build.first_release:
            world.warn("This run began without a load-balancing loss, and goes on without one.")
        elif routers:
            objective.balancer = balance.Balancer(config, routers)
        else:
            world.warn(
                f"The routers of {type(sharded.model).__name__} don't give their scores, so its "
                "experts get no load-balancing loss but what its own code applies."
            )

    def _tune(
        self, sharded: ShardedModel, deployment: Deployment, choice: Choice
    ) -> dict[Optimisation, bool]:
        """Make the blocks fast, and say which of the model's optimisations are in use."""
        model, length = sharded.model, self._spec.data.sequence_length
        choose_attention(model, deployment.attention, packed=deployment.packed)
        cudnn = sharded.mode != "fp32" and suits_cudnn(model, length)
        cudnn &= self._may_use(Optimisation.CUDNN_ATTENTION)
        blocks = choice.recomputed_blocks
        some = blocks if blocks < deployment.shape.layers else None
        sharded.tune(choice.checkpointing, compiled=deployment.compiled, blocks=some)
        return {
            Optimisation.COMPILE: deployment.compiled,
            Optimisation.CUDNN_ATTENTION: prefer_cudnn(self.world.device, allowed=cudnn),
            Optimisation.FLEX_ATTENTION: deployment.attention == "flex",
            Optimisation.FP8_ALL_GATHER: sharded.gathers_fp8,
        }

    def _peak(self, shape: Shape) -> float | None:
        if self.world.device.type == "cpu":
            return None
        own = [self.assignment.gpu] if self.assignment.gpu else []
        gpu = hardware.identify(torch.cuda.get_device_name(self.world.device), own)
        gpu = gpu or next((entry for entry in own if not entry.device_pattern), None)
        if gpu is None or gpu.bf16_tflops is None:
            return None
        flops = shape.flops_per_token(self._spec.data.sequence_length)
        return self.world.size * gpu.bf16_tflops * 1e12 / flops
