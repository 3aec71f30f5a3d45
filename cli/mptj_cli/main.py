"""The `mptj` command line. Each command imports what it needs itself, for quick help and Tab."""

import gc
import json
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from mptj_api.errors import BadInputError
from mptj_api.terminal import printable

BAD_INPUT = 2

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown")

JobFile = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="A job's manifest.")]
JobName = Annotated[
    str | None, typer.Option(metavar="NAME", help="Which job to use, if the file holds several.")
]
Output = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="Replaces `output.uri`. An output on an unavailable claim defaults to `output/NAME`.",
    ),
]
Claims = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=DIR", help="A local folder to use for `pvc://NAME`. Repeatable."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="PATH=VALUE",
        help="Set a field, as in `training.learningRate=1e-4`. `null` removes it. Repeatable.",
    ),
]
ChartValues = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The chart's values, for your own pools and GPUs."),
]
NameOnCluster = Annotated[str, typer.Argument(metavar="NAME", help="The job's name.")]
Namespace = Annotated[
    str | None,
    typer.Option(
        "--namespace", "-n", metavar="NAME", help="The job's namespace. Default: the kubeconfig's."
    ),
]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig context to use.")]


def _need_trainer(purpose: str) -> None:
    if not all(map(find_spec, ("torch", "transformers", "fsspec", "pyarrow"))):
        raise BadInputError(
            f"{purpose} needs the `trainer` extra. In a clone of mptj: pip install '.[trainer]'"
        )
    # Only ranks use torchao. transformers would import it here too, slowly and noisily.
    sys.modules.setdefault("torchao", None)  # type: ignore[arg-type]


def _show_version(context: typer.Context, asked: bool) -> None:
    if asked and not context.resilient_parsing:  # A shell that completes a line parses it too.
        print(f"mptj {version('mptj')}")
        raise typer.Exit


@app.callback()
def _mptj(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train language models in mixed precision, on Kubernetes or on this machine.

    Every command exits with 0 on success, and with 2 on bad input. `validate`, `watch` and `retry`
    work without the `trainer` extra.
    """


@app.command()
def validate(
    files: Annotated[list[Path], typer.Argument(metavar="JOB.yaml...", help="Manifests.")],
    overrides: Overrides = None,
    show: Annotated[
        bool,
        typer.Option("--print", help="Print the resulting manifests, for `kubectl apply -f -`."),
    ] = False,
    values: ChartValues = None,
) -> None:
    """Check manifests as the API server would, and for common mistakes. Needs no cluster."""
    from mptj_api.spec.loading import load_objects_and_jobs
    from mptj_api.spec.surprises import refuse_mistakes, surprises
    from mptj_cli import misnamed, plan

    pools = plan.pools_of(plan.read_values(values))
    problems, objects, verdicts = [], [], sys.stderr if show else sys.stdout
    for file in files:
        try:
            found, jobs = load_objects_and_jobs(file, overrides or [])
        except BadInputError as error:
            problems.append(str(error))
            continue
        objects += found
        for job in jobs:
            slips = misnamed.slips(job.spec, pools)
            mistakes = [slip.message for slip in slips if slip.is_error]
            warnings = [
                *surprises(job.spec),
                *(slip.message for slip in slips if not slip.is_error),
            ]
            try:
                refuse_mistakes(job.spec)
            except BadInputError as error:
                mistakes.append(str(error))
            if mistakes:
                problems += [f"{file}: {mistake}" for mistake in mistakes]
                continue
            print(printable(f"{file}: {job.metadata.name} is valid"), file=verdicts)
            for warning in warnings:
                print(printable(f"{file}: warning: {warning}"), file=verdicts)
    if problems:
        raise BadInputError("\n".join(problems))
    if show:  # In JSON, since YAML's readers disagree about words such as `1e-4` and `no`.
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        print(json.dumps(listed if objects[1:] else objects[0], indent=2))


@app.command()
def run(
    file: JobFile,
    output: Output = None,
    ranks: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=64,
            metavar="N",
            help="How many ranks. Default: the job's, up to this machine's GPUs or cores.",
        ),
    ] = None,
    device: Annotated[
        Literal["cpu", "cuda"] | None,
        typer.Option(
            metavar="cpu|cuda",
            help="Default: GPUs if there are any, unless the job's only pool is `cpu`.",
        ),
    ] = None,
    claim: Claims = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            min=1, max=65535, metavar="PORT", help="Serve Prometheus metrics on loopback."
        ),
    ] = None,
    name: JobName = None,
    overrides: Overrides = None,
) -> None:
    """Train on this machine, with the same trainer and recovery as on a cluster.

    Exits with 1 if training fails. On Ctrl-C, SIGTERM or SIGHUP it saves a checkpoint, and exits
    with 130, 143 or 129. Run the command again to resume.
    """
    from mptj_cli import jobs

    job = jobs.load_job(file, name, overrides or [])
    spec = jobs.localize(job, output, jobs.parse_claims(claim or []))
    if not spec.script:
        _need_trainer("Training")
    elif not find_spec("torch"):
        raise BadInputError("A script runs under torchrun: pip install torch")
    from mptj_cli.run.command import run

    raise typer.Exit(run(job, spec, device, ranks, metrics_port))


@app.command()
def plan(
    file: JobFile,
    pool: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A pool, family or GPU to use in place of the job's pools. Repeatable.",
        ),
    ] = None,
    values: ChartValues = None,
    claim: Claims = None,
    name: JobName = None,
    disk: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The size of the output's volume, as in `2Ti`."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 if the job does not fit.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Show a job's layout, the memory and disk that it needs, and what fits. Needs no GPU."""
    from mptj_api.spec.surprises import refuse_mistakes
    from mptj_cli import jobs, plan
    from mptj_cli.plan.cases import parse_bytes

    disk_bytes = None if disk is None else parse_bytes(disk, "--disk")
    job = jobs.load_job(file, name, overrides or [])
    claims = jobs.parse_claims(claim or [])
    spec = jobs.with_local_model(jobs.for_trainer(job.spec, "plan"), claims)
    refuse_mistakes(spec)
    pools = plan.gpus_by_pool(spec, plan.read_values(values), pool or [])
    if not plan.is_plain_preset(spec):
        _need_trainer("Reading this model's config")
        spec = jobs.with_source_model(spec, claims)
    shape, console = plan.model_shape(spec), Console()
    spec = plan.with_rows_for_model(spec, console)
    shape = plan.with_row_layers(spec, shape, pools)
    if not plan.show_plan(spec, shape, pools, console, disk_bytes) and check:
        raise typer.Exit(1)


@app.command()
def prepare(
    file: JobFile,
    output: Output = None,
    claim: Claims = None,
    name: JobName = None,
    overrides: Overrides = None,
) -> None:
    """Tokenize a job's data into its cache, and show what it will train on. Needs no GPU."""
    from mptj_cli import jobs

    job = jobs.load_job(file, name, overrides or [])
    claims = jobs.parse_claims(claim or [])
    jobs.for_trainer(job.spec, "prepare")  # Before its claims are asked for.
    spec = jobs.for_trainer(jobs.localize(job, output, claims), "prepare")
    _need_trainer("Tokenizing")
    gc.disable()  # As for a worker's imports: these objects stay.
    from mptj_cli.prepare import prepare

    gc.freeze()
    gc.enable()
    prepare(spec, claims, Console())


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Output folders.")],
    metric: Annotated[
        str, typer.Option(metavar="NAME", help="What to plot, such as `eval_loss` or `grad_norm`.")
    ] = "loss",
    claim: Claims = None,
) -> None:
    """Compare the settings, results and curves of runs, given their output folders."""
    from mptj_cli import jobs

    claims = jobs.parse_claims(claim or [])
    if not find_spec("fsspec"):
        raise BadInputError("Comparing needs fsspec, with s3fs or gcsfs for a bucket: install it.")
    from mptj_cli.compare.command import compare

    compare(runs, claims, metric, Console())


@app.command()
def export(
    run: Annotated[
        str,
        typer.Argument(metavar="RUN", help="A run's output folder, on a disk, claim or bucket."),
    ],
    to: Annotated[str, typer.Option(metavar="DIR", help="Where to write the model.")],
    step: Annotated[str, typer.Option(metavar="N|best|last", help="Which checkpoint.")] = "last",
    claim: Claims = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(metavar="URI", help="Where the run's `model.uri` has moved to.")
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="URI", help="Where the run's `model.tokenizer` has moved to."),
    ] = None,
) -> None:
    """Export a model from a checkpoint in a run's output folder. Needs no GPU.

    The run may be live, stopped or failed. Exits with 1 if storage fails.
    """
    from mptj_cli import jobs
    from mptj_cli.export_checks import refuse_gguf

    refuse_gguf(to)
    claims = jobs.parse_claims(claim or [])
    _need_trainer("Exporting")
    from mptj_cli.export import export

    moved = {"model": model, "tokenizer": tokenizer}
    export(run, step, to, claims, Console(), trust_remote_code=trust_remote_code, **moved)


@app.command()
def watch(name: NameOnCluster, namespace: Namespace = None, context: Context = None) -> None:
    """Follow a job on a cluster: its phase, why it waits, its progress and its last rounds.

    Into a pipe, it prints a line for each change. It survives API server outages. Plots start when
    the command does; the output folder's `history.jsonl` has the whole run.

    Needs `list` and `watch` on jobs. Exits with 0 if the job succeeds, 1 if it fails or is deleted,
    and 2 if it can't be watched.
    """
    from mptj_cli.watch.command import watch

    raise typer.Exit(watch(name, namespace, context))


@app.command()
def retry(name: NameOnCluster, namespace: Namespace = None, context: Context = None) -> None:
    """Run a failed job on a cluster again, from its last checkpoint. The job keeps its status.

    Needs `list` and `patch` on jobs. Exits with 1 if the job is deleted, or if the operator does
    not answer within 45 seconds; the request then stays on the job. Exits with 2 if the job is
    missing or has not failed, or if the cluster refuses or can't be reached.
    """
    from mptj_cli.retry import retry

    raise typer.Exit(retry(name, namespace, context))


def main() -> None:
    try:
        app()
    except BadInputError as error:
        from mptj_api.uris import redact

        print(printable(redact(str(error))), file=sys.stderr)
        sys.exit(BAD_INPUT)
