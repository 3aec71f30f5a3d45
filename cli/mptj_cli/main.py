"""The `mptj` command line. Each command imports what it needs itself, so that help is instant."""

import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from mptj_api.errors import BadInputError

BAD_INPUT = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

JobFile = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="A manifest.")]
JobName = Annotated[str | None, typer.Option(help="Which job, if the file holds several.")]
Output = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="In place of output.uri. Default for an output on a claim: output/NAME.",
    ),
]
Claims = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=DIR", help="A folder to stand for pvc://NAME. May be repeated."),
]


def _need_trainer(purpose: str) -> None:
    if not all(map(find_spec, ("torch", "transformers", "fsspec", "pyarrow"))):
        raise BadInputError(
            f"{purpose} needs the `trainer` extra. In a clone of mptj: pip install '.[trainer]'"
        )
    # Only ranks use torchao. transformers would import it here too, slowly and noisily.
    sys.modules.setdefault("torchao", None)  # type: ignore[arg-type]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"mptj {version('mptj')}")
        raise typer.Exit


@app.callback()
def _mptj(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train language models in mixed precision, on Kubernetes or on this machine."""


@app.command()
def validate(files: Annotated[list[Path], typer.Argument(metavar="JOB.yaml...")]) -> None:
    """Check manifests as the API server would, with no cluster."""
    from mptj_api.spec.loading import load_manifests

    problems = []
    for file in files:
        try:
            for job in load_manifests(file):
                print(f"{file}: {job.metadata.name} is valid")
        except BadInputError as error:
            problems.append(str(error))
    if problems:
        raise BadInputError("\n".join(problems))


@app.command()
def run(
    file: JobFile,
    output: Output = None,
    ranks: Annotated[
        int | None,
        typer.Option(min=1, max=64, help="Default: the job's, up to this machine's GPUs or cores."),
    ] = None,
    device: Annotated[
        Literal["cpu", "cuda"] | None,
        typer.Option(help="Default: GPUs if there are any, unless the job's only pool is cpu."),
    ] = None,
    claim: Claims = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve Prometheus metrics on loopback.")
    ] = None,
    name: JobName = None,
) -> None:
    """Train on this machine, with the same trainer and recovery as on a cluster.

    Exits 0 when finished, 2 on bad input, 1 on failure, and 130 or 143 on a signal, after a
    checkpoint. Run it again to resume.
    """
    from mptj_cli import jobs

    job = jobs.load_job(file, name)
    spec = jobs.localize(job, output, jobs.parse_claims(claim or []))
    _need_trainer("Training")
    from mptj_cli.run.command import run

    raise typer.Exit(run(job, spec, device, ranks, metrics_port))


@app.command()
def plan(
    file: JobFile,
    pool: Annotated[
        list[str] | None, typer.Option(help="A pool, family or GPU, in place of the job's pools.")
    ] = None,
    values: Annotated[
        Path | None, typer.Option(help="The chart's values, for your own pools and GPUs.")
    ] = None,
    claim: Claims = None,
    name: JobName = None,
    disk: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The size of the output's volume, as in 2Ti.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Exit 1 if the job does not fit.")] = False,
) -> None:
    """Show the GPU memory, host memory and disk that a job needs, and what fits. Needs no GPU."""
    from rich.console import Console

    from mptj_cli import jobs, plan
    from mptj_cli.plan_checks import parse_bytes

    disk_bytes = None if disk is None else parse_bytes(disk, "--disk")
    spec = jobs.with_local_model(jobs.load_job(file, name).spec, jobs.parse_claims(claim or []))
    pools = plan.gpus_by_pool(spec, plan.read_values(values), pool or [])
    if not plan.is_plain_preset(spec):
        _need_trainer("Reading this model's config")
    if not plan.show_plan(spec, plan.model_shape(spec), pools, Console(), disk_bytes) and check:
        raise typer.Exit(1)


@app.command()
def prepare(
    file: JobFile, output: Output = None, claim: Claims = None, name: JobName = None
) -> None:
    """Tokenize a job's data into its cache, and show what it will train on. Needs no GPU."""
    from rich.console import Console

    from mptj_cli import jobs

    spec = jobs.localize(jobs.load_job(file, name), output, jobs.parse_claims(claim or []))
    _need_trainer("Tokenizing")
    from mptj_cli.prepare import prepare

    prepare(spec, Console())


@app.command()
def watch(
    name: Annotated[str, typer.Argument(help="The job's name.")],
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Default: the kubeconfig's.")
    ] = None,
    context: Annotated[str | None, typer.Option(help="A context of the kubeconfig.")] = None,
) -> None:
    """Follow a job on a cluster. Exits 0 when it succeeds, and 1 when it fails."""
    from mptj_cli.watch.command import watch

    raise typer.Exit(watch(name, namespace, context))


def main() -> None:
    try:
        app()
    except BadInputError as error:
        from mptj_api.uris import redact

        print(redact(str(error)), file=sys.stderr)
        sys.exit(BAD_INPUT)
