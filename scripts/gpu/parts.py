"""The two parts of `make gpu`. Each ends by its deadline, and returns whether it passed."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from scripts.gpu import wheels
from scripts.gpu.limits import status_by

TESTS = "tests/trainer/test_gpu.py"
_SOURCES = (".", "api", "trainer", "cli")
_PYTEST = (sys.executable, "-m", "pytest", "-p", "xdist", "-p", "timeout", "-p", "no:cacheprovider")
_TABLE_MARGIN_SECONDS = 20
"""For the table to end its last run, and print the rows that it has."""
_CHECK = """
import sys
try:
    import torch
    if not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} in {sys.executable} finds no GPU, so nothing was run. "
            "This needs an NVIDIA card that nvidia-smi shows, and a CUDA build of torch."
        )
    from importlib.metadata import version
    print(", ".join(f"{name} {version(name)}" for name in sys.argv[1:]))
except ImportError as error:
    sys.exit(
        f"{error}, in {sys.executable}. It must have torch and transformers. For the rest, "
        "run `make gpu-wheels` where there is a network, and bring .wheels/ here."
    )
"""


def use_scratch(scratch: Path) -> None:
    """Let the commands that follow find mptj and the wheels, and write nothing beside either."""
    torch = find_spec("torch")
    if torch and Path(torch.cached).is_file() and not sys.pycache_prefix:
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    else:  # Or every process would compile torch's source again.
        os.environ.setdefault("PYTHONPYCACHEPREFIX", str(scratch / "bytecode"))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    wheels.unpack(wheels.FOLDER, site := scratch / "site")
    paths = [*(wheels.ROOT / name for name in _SOURCES), site, os.environ.get("PYTHONPATH")]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(str(path) for path in paths if path),
        PYTHONUNBUFFERED="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",  # The machine's own may not suit our pytest.
        HF_HUB_OFFLINE="1",
    )


def machine_is_ready(deadline: float) -> bool:
    names = ("torch", "transformers", "pyarrow", *wheels.ON_TORCH, *wheels.WITH_DEPENDENCIES)
    return _succeeds("Looking for a GPU", deadline, "-c", _CHECK, *names)


def tests(deadline: float, scratch: Path, selection: Sequence[str]) -> bool:
    """All at once, each in a process of its own, so that one that hangs takes no other's time."""
    listing = scratch / "tests"
    collect = (*_PYTEST, "--collect-only", "-q", *(selection or [TESTS]))
    if status_by(deadline, _start(listing, *collect)) != 0:
        print(f"{listing.read_text()}\nThe tests could not be collected.")
        return False
    names = [line for line in listing.read_text().splitlines() if "::" in line.partition(" ")[0]]
    print(f"Running {len(names)} tests, for at most {deadline - time.monotonic():.0f} s.")
    running = {}
    for index, name in enumerate(names):
        log, options = scratch / f"{index}.log", ("-qs", "--tb=short", "--timeout=0")
        command = (*_PYTEST, *options, f"--basetemp={scratch / str(index)}", name)
        running[name] = _start(log, *command), log
    verdicts = {name: _verdict(deadline, *started) for name, started in running.items()}
    for name, verdict in verdicts.items():
        print(f"{name}: {verdict}")
    return all(verdict.startswith("1 passed") for verdict in verdicts.values())


def table(deadline: float, options: Sequence[str]) -> bool:
    # A time and not a duration, or slow imports would put the table's end after ours.
    until = time.time() + deadline - time.monotonic() - _TABLE_MARGIN_SECONDS
    return _succeeds("The table", deadline, "-m", "benchmarks.h100", f"--until={until}", *options)


def _start(log: Path, *command: str) -> subprocess.Popen[bytes]:
    with log.open("w") as output:
        return subprocess.Popen(command, stdout=output, stderr=output)


def _verdict(deadline: float, test: subprocess.Popen[bytes], log: Path) -> str:
    """Only a pass is one: pytest also exits with 0 after a skip."""
    status, output = status_by(deadline, test), log.read_text(errors="replace")
    passes = [line for line in output.splitlines() if line.startswith("1 passed")]
    if status == 0 and passes:
        return passes[-1]
    print(output)
    return {None: "FAILED: not done in time", 0: "FAILED: skipped"}.get(status, "FAILED")


def _succeeds(what: str, deadline: float, *arguments: str) -> bool:
    status = status_by(deadline, subprocess.Popen((sys.executable, *arguments)))
    if status is None:
        print(f"{what} was not done in time, and was ended.")
    return status == 0
