"""One round on one rank, in running order: claim the folder, prepare, load, train, finish."""

import json
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from mptj_api.errors import BadInputError
from mptj_api.protocol import Activity, Assignment, Roster
from mptj_api.reasons import Reason
from mptj_api.spec import JobSpec
from mptj_trainer import data
from mptj_trainer.model.definition import Origin
from mptj_trainer.output import run
from mptj_trainer.output.checkpoints.checkpoint import RunState, highest_fence
from mptj_trainer.output.checkpoints.checkpointer import find_candidates
from mptj_trainer.output.export import CONFIG_FILE, export
from mptj_trainer.output.fence import Fence, Mark
from mptj_trainer.output.stored import write_record
from mptj_trainer.ranks.world import World
from mptj_trainer.stores import refusals
from mptj_trainer.stores.folders import Folder
from mptj_trainer.training.assembly import Assembly
from mptj_trainer.training.loop import Loop, Parts
from mptj_trainer.training.network import Network

_SHARING_PATIENCE_SECONDS = 60
"""How long NFS may remember an old listing."""


class Round:
    def __init__(self, assignment: Assignment, roster: Roster, world: World, scratch: Path) -> None:
        self._assignment, self._roster, self._world = assignment, roster, world
        self._spec: JobSpec = assignment.job_spec()
        self._output = Folder.at(self._spec.output.uri)
        self._run, self._fence = self._claim_output()
        revisions = self._run.model_revision, self._run.tokenizer_revision
        self._origin = Origin(self._spec, scratch, *revisions)

    def play(self) -> Reason:
        world, training = self._world, self._spec.training
        world.channel.begin(Activity.DOWNLOADING)
        tokenizer = world.local_leader_first(self._origin.tokenizer)
        corpus = self._prepare_data(tokenizer)
        total_steps = training.steps or data.steps_for(
            training.epochs or 1, len(corpus.train), training.global_batch_size
        )
        candidates = find_candidates(world, self._fence)
        if self._was_finished(total_steps, resumable=bool(candidates)):
            return Reason.COMPLETED
        network = Network(world)
        parts, state = Assembly(
            assignment=self._assignment,
            roster=self._roster,
            world=world,
            fence=self._fence,
            origin=self._origin,
            corpus=corpus,
            total_steps=total_steps,
            candidates=candidates,
        ).build(tokenizer)
        parts = network.check(parts)
        world.channel.send(setup=parts.setup)
        loop = Loop(parts, state)
        if not loop.run():
            parts.journal.flush()
            return Reason.STOPPED
        self._finish(parts, loop.state, tokenizer)
        return Reason.COMPLETED

    def _claim_output(self) -> tuple[run.Run, Fence]:
        output, job = self._output, self._assignment.uid

        def claim() -> str:
            with refusals.writing(output):
                # In this order, a job that is refused does not fence out the one that belongs here.
                record = run.identify(output, self._spec, job)
                used = highest_fence(output / run.CHECKPOINTS)
                fence = Fence.put_up(output, job, self._roster.round, above=used)
                write_record(record, output, run.RUN_FILE)
            return json.dumps([record.to_dict(), fence.mark.to_dict()])

        record, mark = json.loads(self._world.from_lead(claim))
        fence = Fence(output, Mark.model_validate(mark))
        stall = self._spec.recovery.stall_timeout_seconds
        fence.prove_shared(min(_SHARING_PATIENCE_SECONDS, stall))
        return run.Run.model_validate(record), fence

    def _prepare_data(self, tokenizer: PreTrainedTokenizerBase) -> data.Corpus:
        world = self._world
        world.channel.begin(Activity.TOKENIZING)
        inputs = self._spec.data, self._run.data, tokenizer, run.cache_folder(self._spec)
        data.prepare(*inputs, part=world.rank, parts=world.size, tick=world.tick)
        world.meet()
        corpus = data.open_corpus(*inputs)
        if corpus.warnings:
            world.warn(" ".join(corpus.warnings))
        return corpus

    def _was_finished(self, total_steps: int, *, resumable: bool) -> bool:
        """Whether an earlier round got to the end. If `steps` has grown since, the run goes on."""

        def look() -> str:
            done = run.read_done(self._output)
            exported = (self._output / run.MODEL).exists(CONFIG_FILE)
            if done and done.progress.step == total_steps and exported:
                return done.to_json()
            if done and not resumable:
                raise BadInputError(
                    f"The run in {self._output.uri} finished at step {done.progress.step}, and its "
                    "checkpoints are gone. To train further, name its model folder as model.uri, "
                    "with another output folder."
                )
            return ""

        if not (text := self._world.from_lead(look)):
            return False
        done = run.Done.model_validate_json(text)
        self._world.note(f"This run already finished, at step {done.progress.step}.")
        self._world.channel.send(
            setup=done.setup.but(resumed_from_step=done.progress.step),
            progress=done.progress.but(kept_seconds=0),
            checkpoint=done.checkpoint,
        )
        return True

    def _finish(self, parts: Parts, state: RunState, tokenizer: PreTrainedTokenizerBase) -> None:
        world, checkpoint = self._world, parts.checkpointer.last
        assert state.progress is not None
        assert checkpoint is not None
        progress = state.progress.but(kept_seconds=state.kept_seconds)
        world.channel.send(progress=progress)
        world.channel.begin(Activity.EXPORTING)
        parts.journal.flush()
        export(parts.sharded, tokenizer, self._origin.generation_config(), world, self._fence)
        if world.is_lead:
            self._fence.check()
            done = run.Done(setup=parts.setup, progress=progress, checkpoint=checkpoint)
            write_record(done, self._output, run.DONE_FILE)
        world.meet()
