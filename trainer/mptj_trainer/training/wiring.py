"""Making the loop's parts and connecting them. Nothing here waits for another rank."""

from functools import partial

from transformers import PreTrainedTokenizerBase

from mptj_api.spec import JobSpec
from mptj_trainer.data import Corpus
from mptj_trainer.loop.best import Best
from mptj_trainer.loop.cadence import Cadence
from mptj_trainer.loop.evaluation import Evaluator
from mptj_trainer.loop.journal import Journal
from mptj_trainer.loop.loop import Loop
from mptj_trainer.loop.profiling import Profiler
from mptj_trainer.loop.reporting import Reporting
from mptj_trainer.loop.saving import Saving
from mptj_trainer.loop.snapshots import Snapshots
from mptj_trainer.loop.steps import Steps
from mptj_trainer.loop.vote import Votes
from mptj_trainer.objectives.base import Objective
from mptj_trainer.optimizers.base import Optimizer
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.output.checkpoints.checkpointer import Checkpointer
from mptj_trainer.parallel.sharding import ShardedModel
from mptj_trainer.step.buckets import buckets_for
from mptj_trainer.step.feed import Feed, TrainingFeed
from mptj_trainer.step.first_passes import FirstPasses
from mptj_trainer.step.layer_watch import LayerWatch
from mptj_trainer.step.queue import StepQueue
from mptj_trainer.step.stepper import Stepper
from mptj_trainer.step.suspects.replay import Replayer
from mptj_trainer.step.suspects.step_reports import StepReports
from mptj_trainer.stores.folders import Folder


def wire_loop(
    *,
    spec: JobSpec,
    corpus: Corpus,
    tokenizer: PreTrainedTokenizerBase,
    output: Folder,
    sharded: ShardedModel,
    objective: Objective,
    optimizer: Optimizer,
    checkpointer: Checkpointer,
    snapshots: Snapshots,
    journal: Journal,
    state: RunState,
    total_steps: int,
    micro_batch_size: int,
    compiled: bool,
    peak_tokens_per_second: float | None,
) -> Loop:
    mesh, world, training = sharded.mesh, sharded.mesh.world, spec.training
    stepper = Stepper(
        sharded,
        objective,
        optimizer,
        max_grad_norm=training.max_grad_norm,
        before_update=snapshots.before_update,
    )
    adaptive = spec.precision.fp8_settings.adaptive
    layers = LayerWatch(sharded, world, state, adaptive=adaptive, compiled=compiled)
    feed_of = partial(Feed, objective=objective, mesh=mesh, micro_batch_size=micro_batch_size)
    feed, replayer = feed_of(corpus.train), None
    if training.spikes != "ignore":
        replayer = Replayer(
            world=world,
            sharded=sharded,
            stepper=stepper,
            feed=feed,
            reports=StepReports(world, output, corpus.train, tokenizer),
            measuring=layers.measuring,
            compiled=compiled,
            skips_spikes=training.spikes == "skip",
        )
    queue = StepQueue(spec, total_steps, sharded, stepper, layers, replayer)
    first_passes = FirstPasses(sharded.decoder, world, layers, compiled=compiled)
    steps = Steps(spec, world, state, queue, first_passes, journal)
    has_eval_data = corpus.eval is not None
    cadence = Cadence(spec, world, checkpointer, total_steps, has_eval_data=has_eval_data)
    buckets = buckets_for(spec, sharded.model.config, mesh.layout, micro_batch_size)
    votes, best = Votes(world, steps, cadence, buckets), Best(is_kept=bool(spec.output.keep_best))
    eval_feeds = {name: feed_of(rows) for name, rows in corpus.evals.items()}
    evaluator = Evaluator(sharded, stepper, eval_feeds, votes, first_passes)
    return Loop(
        world=world,
        feed=TrainingFeed(feed, corpus, training, total_steps),
        votes=votes,
        steps=steps,
        cadence=cadence,
        saving=Saving(world, steps, cadence, checkpointer, snapshots, journal, best),
        reporting=Reporting(
            training,
            world,
            corpus,
            steps,
            cadence,
            evaluator,
            journal,
            best,
            peak_tokens_per_second,
        ),
        profiler=Profiler(training.profile, world, output),
    )
