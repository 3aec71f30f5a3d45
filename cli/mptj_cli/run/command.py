"""`mptj run`: devices, environment, signals and metrics around a local job."""

import asyncio
import os
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

from prometheus_client import CollectorRegistry, start_http_server
from rich.console import Console

from mptj_api import names, uris
from mptj_api.errors import BadInputError
from mptj_api.metrics import JobCollector
from mptj_api.reasons import Reason
from mptj_api.recovery.policy import Decision
from mptj_api.spec import AnyJobSpec, Manifest
from mptj_api.terminal import printable
from mptj_cli.run.display import Audience, audience_for
from mptj_cli.run.local_job import LOOPBACK, Device, LocalJob
from mptj_cli.run.stopping import StopSignals, outlive_readers
from mptj_trainer.agent.logs.lines import figures
from mptj_trainer.agent.processes import fork_server, open_files
from mptj_trainer.agent.program import program_for

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def _count_gpus() -> int:
    """Count GPUs in another process, and only if there is a driver: torch is slow to import."""
    if not any(map(Path.exists, map(Path, _DRIVER_FILES))):
        return 0
    script = "import torch; print(torch.cuda.device_count())"
    answer = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    return int(answer.stdout.split()[-1])


def choose_devices(
    spec: AnyJobSpec, device: Device | None, ranks: int | None
) -> tuple[Device, int]:
    """Return the device and the number of ranks: GPUs, if there are any that the job may use."""
    wanted = spec.workers * spec.gpus_per_worker
    wants_cpu = device == "cpu" or (not device and spec.pools == [names.CPU_POOL])
    gpus = 0 if wants_cpu else _count_gpus()
    if gpus:
        if ranks and ranks > gpus:
            raise BadInputError(f"--ranks {ranks} needs {ranks} GPUs, and torch finds {gpus}.")
        return "cuda", _suiting_widths(spec, ranks, most=min(wanted, gpus))
    if device == "cuda" or (not device and spec.pools and names.CPU_POOL not in spec.pools):
        raise BadInputError(
            "The job asks for GPUs, and torch finds none here. To train on the CPU all the same, "
            "pass --device cpu."
        )
    return "cpu", _suiting_widths(spec, ranks, most=min(wanted, max(os.cpu_count() or 1, 2)))


def _suiting_widths(spec: AnyJobSpec, asked: int | None, *, most: int) -> int:
    """Return the ranks that were asked for, or else the most that the spec's widths divide."""
    sharding = spec.sharding
    ranks = asked or most - most % sharding.rank_multiple or most
    widths = {"context": sharding.context_parallel, "expert": sharding.expert_parallel}
    for name, width in widths.items():
        if width and ranks % width:
            raise BadInputError(
                f"sharding.{name}Parallel is {width}, which does not divide the {ranks} "
                f"rank{'s' * (ranks > 1)} here. Pass --set sharding.{name}Parallel=null to have a "
                f"width chosen, or --ranks with a multiple of {sharding.rank_multiple}."
            )
    return ranks


def _set_environment(spec: AnyJobSpec) -> None:
    """Set `spec.env`. Values from Secrets and ConfigMaps must come from the shell here."""
    os.environ.update({each.name: each.value for each in spec.env if each.value is not None})
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def _serve_metrics(job: LocalJob, port: int) -> None:
    registry = CollectorRegistry()
    registry.register(JobCollector(lambda: [job.sample()]))
    try:
        start_http_server(port, LOOPBACK, registry)
    except OSError as error:
        raise BadInputError(f"--metrics-port {port}: {error.strerror}. Choose another.") from error


async def _run_until_signal(job: LocalJob, signals: StopSignals) -> Decision:
    signals.listen()
    return await job.run()


def run(
    manifest: Manifest,
    spec: AnyJobSpec,
    device: Device | None,
    ranks: int | None,
    metrics_port: int | None,
) -> int:
    """Train, and return the exit code."""
    device, ranks = choose_devices(spec, device, ranks)
    spec, name = spec.but(gpus_per_worker=ranks), manifest.metadata.name
    output = printable(uris.redact(spec.output.uri.rstrip("/")))
    _set_environment(spec)
    open_files.raise_limit()
    outlive_readers()
    program = program_for(spec)
    fork_server.set_preload(program.preload)
    # A script's own output would tear a progress bar.
    display = audience_for(Console()) if program.reports_everything else nullcontext(Audience())
    with display as audience:
        job = LocalJob(name, manifest.metadata.namespace, spec, device, audience)
        if metrics_port:
            _serve_metrics(job, metrics_port)
        kind = "GPU" if device == "cuda" else "CPU rank"
        audience.say(f"Training {name} on {ranks} {kind}{'s' * (ranks > 1)}, into {output}")
        signals = StopSignals(audience.say, job.stop)
        decision = asyncio.run(_run_until_signal(job, signals))
    report, ending = job.report, decision.cause.ending
    if decision.verdict == "retry":
        last = job.status.last_checkpoint
        unsaved = " with nothing saved" if program.reports_everything else ""
        saved = f" at step {last.step}" if last else unsaved
        print(f"Stopped{saved}. Run the same command to go on.")
        return 128 + signals.first
    if decision.verdict == "fail":
        print(f"{ending.reason}: {ending.message}\n{decision.response}", file=sys.stderr)
        if job.log:
            print(f"The round's log is {output}/{job.log}", file=sys.stderr)
        return 2 if ending.reason is Reason.BAD_INPUT else 1
    if not program.reports_everything:
        print(f"The script has finished. Its output folder is {output}")
    elif report.progress:
        print(f"Finished {report.progress.step} steps: {figures(report.progress)}")
        if omitted := job.status.recovery.omissions.describe():
            print(omitted)
        print(f"The model is in {output}/model")
        if (best := report.progress.best_step) not in (None, report.progress.step):
            print(
                f"Step {best} had the lowest evaluation loss. For its model: "
                f"mptj export {shlex.quote(output)} --step best --to DIR"
            )
    return 0
