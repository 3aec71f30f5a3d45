"""The packages that `make gpu` needs beyond torch and transformers, as wheels that can travel.

Only the standard library and pip are used, since neither machine need have anything else.
"""

import re
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from tests.cluster.machine.commands import run

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".wheels"
LIMIT_MIB = 60
WITH_DEPENDENCIES = (
    "aiohttp",
    "prometheus-client",
    "psutil",
    "pydantic",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "zlib-ng",
)
ON_TORCH = ("accelerate", "peft", "torchao")
"""Their dependencies would bring a second torch."""
PYARROW = "pyarrow==19.0.1"
"""The oldest that the trainer takes. The one in constraints.txt would fill the limit alone."""
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux2014_x86_64")
_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")


def gather(python_version: str) -> None:
    """Download the wheels for that Python on x86-64 Linux, whatever this machine is."""
    with tempfile.TemporaryDirectory() as scratch:
        download = (
            *(*_PIP, "download", "--dest", scratch, "--only-binary=:all:"),
            *(f"--python-version={python_version}", *(f"--platform={p}" for p in _PLATFORMS)),
        )
        pinned = (*download, "--constraint", ROOT / "constraints.txt")
        run(*pinned, *WITH_DEPENDENCIES)
        run(*pinned, "--no-deps", *ON_TORCH)
        run(*download, "--no-deps", PYARROW)
        keep(Path(scratch), FOLDER)


def keep(downloads: Path, folder: Path) -> None:
    """Replace the folder's wheels, if the new ones are within the limit."""
    sizes = {wheel.name: wheel.stat().st_size / 2**20 for wheel in downloads.iterdir()}
    total, largest = sum(sizes.values()), max(sizes, key=sizes.__getitem__)
    if total >= LIMIT_MIB:
        sys.exit(
            f"The wheels take {total:.1f} MiB, and must stay under {LIMIT_MIB}. The largest is "
            f"{largest}, at {sizes[largest]:.1f} MiB: name a smaller release in {__file__}."
        )
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(downloads, folder)
    folder.chmod(0o755)
    print(f"{folder} holds {len(sizes)} wheels, {total:.1f} MiB in all.")


def unpack(folder: Path, target: Path) -> None:
    """Install into `target` the wheels of which this Python has no release, or an older one."""
    if wanted := [wheel for wheel in sorted(folder.glob("*.whl")) if _is_newer(wheel)]:
        options = ("--no-index", "--no-deps", "--no-compile", "--no-cache-dir")
        run(*_PIP, "install", *options, "--target", target, *wanted)


def _is_newer(wheel: Path) -> bool:
    name, version = wheel.name.split("-")[:2]
    try:
        return _numbers(version) > _numbers(metadata.version(name))
    except metadata.PackageNotFoundError:
        return True


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
