"""Putting a round's model together: plan its memory, shard it, give it weights, and tune it."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from mptj_api.errors import BadInputError
from mptj_api.protocol import Activity, Assignment, Optimisation, Progress, Roster, Setup
from mptj_api.sizing import hardware
from mptj_api.sizing.memory import Choice, Deployment, Shape
from mptj_api.spec import JobSpec, Mode
from mptj_trainer.data import Corpus
from mptj_trainer.model import allocator, precision, weights
from mptj_trainer.model.attention import choose_attention, prefer_cudnn, suits_cudnn
from mptj_trainer.model.definition import Origin, shape_of
from mptj_trainer.model.numerics import Numerics
from mptj_trainer.model.optimizer import Optimizer
from mptj_trainer.model.sharding import ShardedModel, shard_model
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.output.checkpoints.checkpointer import Candidate, Checkpointer
from mptj_trainer.output.fence import Fence
from mptj_trainer.output.run import DONE_FILE
from mptj_trainer.ranks.world import World
from mptj_trainer.training.loop import Parts
from mptj_trainer.training.profiling import Profiler
from mptj_trainer.training.step import Stepper
from mptj_trainer.training.step_logging import Journal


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
        model = self.origin.empty_model(tokenizer)
        deployment = self._deployment(shape_of(model), mode)
        choice = deployment.choose(self.roster.remedies)
        sharded = shard_model(
            model, spec, mode, world, fp8_all_gather=self._may_use(Optimisation.FP8_ALL_GATHER)
        )
        optimizer = Optimizer(sharded, spec.training)
        keep = spec.output.keep_checkpoints
        staged = not self.roster.remedies.unstaged_saves
        checkpointer = Checkpointer(world, self.fence, sharded, optimizer, keep, staged=staged)
        state = self._resume(checkpointer) if self.candidates else self._begin(sharded)
        last_logged = state.step
        if self._was_cut_short(state):
            state, last_logged = self._as_last_step(state), state.step - 1
        optimizer.set_updates_so_far(state.step - state.numerics.skipped_steps)
        sharded.after_update()
        self._probe(sharded)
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
        )
        parts = Parts(
            spec=spec,
            setup=setup,
            world=world,
            corpus=self.corpus,
            sharded=sharded,
            stepper=Stepper(sharded, optimizer, world),
            checkpointer=checkpointer,
            journal=Journal(world, self.fence, last_logged),
            profiler=Profiler(spec.training.profile, world, self.fence.output),
            compiled=deployment.compiled,
            peak_tokens_per_second=self._peak(deployment.shape),
        )
        return parts, parts.journal.with_last_evaluation(state).but(diverged_in=diverged_in)

    def _may_use(self, optimisation: Optimisation) -> bool:
        return optimisation not in self.roster.remedies.without

    def _mode(self) -> tuple[Mode, Mode | None]:
        """The mode in force, and the one that the run left because it diverged, if it did."""
        spec = self._spec.precision
        newest = next((each.manifest for each in self.candidates if each.manifest), None)
        # A job that was created anew has no remedies, so the checkpoint remembers too.
        remembered = newest is not None and newest.state.diverged_in == spec.mode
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

    def _resume(self, checkpointer: Checkpointer) -> RunState:
        state, output = checkpointer.resume(self.candidates), self.fence.output
        if state.step > self.total_steps:
            raise BadInputError(
                f"The run in {output.uri} is at step {state.step}, past the {self.total_steps} "
                "that the manifest asks for. Ask for more, or use another output folder."
            )
        if self.world.is_lead:
            self.fence.check()
            output.remove(DONE_FILE)
        job = self.assignment.uid
        return state if state.job == job else state.but(job=job, kept_seconds=0)

    def _was_cut_short(self, state: RunState) -> bool:
        """Whether `steps` has been lowered to a step that was not the last when it was saved."""
        logged = state.progress and (state.progress.step, state.progress.total_steps)
        return state.step == self.total_steps and logged != (state.step, state.step)

    def _as_last_step(self, state: RunState) -> RunState:
        """With a line for the loop to evaluate and log. A step that was not logged has no loss."""
        if state.numerics.skipped_steps == state.step:
            raise BadInputError(
                f"All {state.step} steps of the run in {self.fence.output.uri} were skipped, so "
                "there is no trained model to export. Ask for more steps."
            )
        progress = state.progress
        if progress is None or progress.step != state.step:
            progress = Progress(
                step=state.step,
                total_steps=state.step,
                loss_scale=state.numerics.scale,
                skips=state.numerics.skips,
                tokens=state.tokens,
            )
        return state.but(progress=progress.but(total_steps=state.step))

    def _begin(self, sharded: ShardedModel) -> RunState:
        world, spec = self.world, self._spec
        if source := self.origin.source:
            world.channel.begin(Activity.DOWNLOADING)
            folder = world.local_leader_first(lambda: source.weights(world.tick))
            world.channel.begin(Activity.LOADING)
            pretrained = weights.Pretrained(folder, source.uri)
            if keys := pretrained.keys_for(sharded):
                pretrained.read(sharded, keys, world.tick)
            else:
                world.warn("These weights need converting, so each rank reads the whole model.")
                pretrained.convert(sharded, trust_remote_code=spec.model.trust_remote_code)
        else:
            weights.initialize(sharded, spec.training.seed, world.tick)
        world.meet()
        numerics = Numerics.start(sharded.mode, spec.precision.loss_scale)
        return RunState(step=0, numerics=numerics, job=self.assignment.uid, world_size=world.size)

    def _probe(self, sharded: ShardedModel) -> None:
        if self._spec.model.preset:
            return  # A Llama's logits and masks are known.
        prefer_cudnn(self.world.device, allowed=False)  # It would plan for this one tiny shape.
        with sharded.evaluating():
            sharded.objective.probe(self.world.device, packed=self.corpus.isolated)
        if sharded.objective.head is None:
            self.world.note("This model makes its logits its own way, so all are held at once.")

    def _tune(
        self, sharded: ShardedModel, deployment: Deployment, choice: Choice
    ) -> dict[Optimisation, bool]:
        """Make the blocks fast, and say which of the model's optimisations are in use."""
        model, length = sharded.model, self._spec.data.sequence_length
        flex = deployment.attention == "flex"
        choose_attention(model, length, packed=deployment.packed, flex=flex)
        cudnn = sharded.mode != "fp32" and suits_cudnn(model, length)
        cudnn &= self._may_use(Optimisation.CUDNN_ATTENTION)
        blocks = choice.recomputed_blocks
        some = blocks if blocks < deployment.shape.layers else None
        sharded.tune(choice.checkpointing, compiled=deployment.compiled, blocks=some)
        return {
            Optimisation.COMPILE: deployment.compiled,
            Optimisation.CUDNN_ATTENTION: prefer_cudnn(self.world.device, allowed=cudnn),
            Optimisation.FLEX_ATTENTION: flex,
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
