"""What a round starts from: a snapshot, a checkpoint, another run's, or first weights."""

from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedModel

from mptj_api.errors import BadInputError
from mptj_api.protocol.figures import Progress
from mptj_api.protocol.up import Activity
from mptj_trainer.model.definition import Origin
from mptj_trainer.model.source.build import ModelBuild
from mptj_trainer.numerics.scaling import Numerics
from mptj_trainer.optimizers.base import Optimizer
from mptj_trainer.output.branch import BranchPoint, rows_before
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.output.checkpoints.checkpointer import Candidate, Checkpointer
from mptj_trainer.output.fence import Fence
from mptj_trainer.parallel import weights
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.ranks.world import World
from mptj_trainer.stores.run_folder import DONE_FILE
from mptj_trainer.training.reruns import rate_jump


@dataclass(frozen=True)
class Start:
    job: str
    world: World
    fence: Fence
    origin: Origin
    total_steps: int
    candidates: list[Candidate]

    @cached_property
    def branch_point(self) -> BranchPoint | None:
        source = self.origin.spec.model.from_checkpoint
        return BranchPoint(self.world, source, self.fence.guarded) if source else None

    def resume(self, checkpointer: Checkpointer) -> RunState:
        """Return the state of the snapshot that is loaded, or else load a checkpoint."""
        loaded, output = checkpointer.resumed and checkpointer.resumed.manifest, self.fence.guarded
        state = loaded.state if loaded else checkpointer.resume(self.candidates)
        if state.step > self.total_steps:
            raise BadInputError(
                f"The run in {output.uri} is at step {state.step}, past the {self.total_steps} "
                "that the manifest asks for. Ask for more, or use another output folder."
            )
        if self.world.is_lead:
            output.remove(DONE_FILE)
        if jump := rate_jump(self.origin.spec.training, state.progress, self.total_steps):
            self.world.warn(jump)
        return state if state.job == self.job else state.but(job=self.job, kept_seconds=0)

    def tell_of_lost_snapshot(self, lost_step: int, step: int, *, in_memory: bool) -> None:
        if lost_step > step:
            kind = "snapshot" if in_memory else "checkpoint"
            source = f"the {kind} of step {step}" if step else "the start"
            self.world.warn(
                f"The snapshot of step {lost_step} is not whole, as when a worker and its mirror "
                f"are both gone. Going on from {source}."
            )

    def was_cut_short(self, state: RunState) -> bool:
        """Whether `steps` has been lowered to a step that was not the last when it was saved."""
        logged = state.progress
        logged_as_last = logged and logged.step == state.step and logged.total_steps == state.step
        return state.step == self.total_steps and not logged_as_last

    def as_last_step(self, state: RunState) -> RunState:
        """Give a state a last line for the loop to log. It has no loss if its step had none."""
        if state.numerics.skipped_most(state.step):
            skipped = state.numerics.skipped_steps
            share = "All" if skipped == state.step else f"{skipped} of the"
            raise BadInputError(
                f"{share} {state.step} steps of the run in {self.fence.output.uri} were skipped, "
                "so there is no trained model to export. Ask for more steps."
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

    def open_pretrained(self) -> weights.Pretrained | None:
        if not (source := self.origin.source):
            return None
        world = self.world
        world.channel.begin(Activity.DOWNLOADING)
        folder = world.local_leader_first(lambda: source.weights(world.tick))
        world.channel.begin(Activity.LOADING)
        return weights.Pretrained(folder, source.uri)

    def build_for(self, pretrained: weights.Pretrained, model: PreTrainedModel) -> ModelBuild:
        """Find what only the files can tell, and say where the model departs from its config."""
        world, origin, uri = self.world, self.origin, self.origin.spec.model.uri
        own_head = world.from_lead(bool, lambda: pretrained.has_own_head(model, world.tick))
        if own_head and origin.overrides("tie_word_embeddings"):
            own_head = False
            world.warn(f"The head in {uri} is dropped, as model.config ties it to the embedding.")
        elif own_head:
            world.warn(
                f"The config in {uri} ties the head to the embedding, but its files hold another "
                "head. Both are kept and trained, and the export's config says so."
            )
        before, now = (
            config.get_text_config().vocab_size for config in (origin.saved_config(), model.config)
        )
        if now > before:
            world.warn(
                f"The embedding grows from {before} rows to {now}, to hold the tokenizer's tokens. "
                "The new ones mean nothing until they are trained."
            )
        return ModelBuild(own_head=own_head, plain_files=pretrained.layout(model).is_plain)

    def load_base(self, sharded: ShardedModel, earlier: RunState) -> None:
        """Load the weights that LoRA freezes from the source, as no checkpoint holds them."""
        if sharded.adapter and (pretrained := self.open_pretrained()):
            if self.world.is_lead:
                pretrained.check_is(earlier.base)
            pretrained.load(sharded, self.world.tick)
            self.world.meet()

    def begin(
        self, sharded: ShardedModel, pretrained: weights.Pretrained | None, build: ModelBuild
    ) -> RunState:
        world, seed, base = self.world, self.origin.spec.training.seed, None
        if pretrained:
            base = world.from_lead(str, pretrained.identity) if sharded.adapter else None
            pretrained.load(sharded, world.tick)
            weights.initialize_pairs(sharded, seed)
        else:
            weights.initialize(sharded, seed, world.tick)
        world.meet()
        return self._first_state(sharded, build).but(base=base)

    def branch(
        self, sharded: ShardedModel, optimizer: Optimizer, checkpointer: Checkpointer
    ) -> RunState:
        """Load another run's checkpoint and save a copy, so that the branch can do without it."""
        source = self.origin.spec.model.from_checkpoint
        assert source is not None
        assert self.branch_point is not None
        with_moments = source.optimizer
        unwanted = () if with_moments else optimizer.state()
        slices = {
            name: each for name, each in checkpointer.slices().items() if name not in unwanted
        }
        theirs = self.branch_point.load(slices)
        self.world.note(f"Branching from step {theirs.step} of {source.uri}.")
        state = self._first_state(sharded, theirs.build).but(
            base=theirs.base,
            earlier_updates=theirs.updates if with_moments else None,
            earlier_rows=self.world.from_lead(
                list[int] | None, lambda: rows_before(self.fence.guarded, theirs)
            ),
            bf16_layers=theirs.bf16_layers,
        )
        checkpointer.save(state, lambda: None)
        checkpointer.wait()
        return state

    def _first_state(self, sharded: ShardedModel, build: ModelBuild) -> RunState:
        numerics = Numerics.start(sharded.mode, self.origin.spec.precision.loss_scale)
        size = self.world.size
        return RunState(step=0, numerics=numerics, job=self.job, world_size=size, build=build)
