"""Getting packages from the host's apt sources, without installing them."""

import hashlib
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster.machine.cache import CACHE, locked
from tests.cluster.machine.commands import run

_STATE = CACHE / "apt"
# The host's hooks would refresh or clean its own caches.
_CONFIG = f"""
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Dir::State "{_STATE}";
Dir::State::lists "{_STATE}/lists";
Dir::Cache "{_STATE}";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Cache::srcpkgcache "srcpkgcache.bin";
Debug::NoLocking "true";
APT::Install-Recommends "false";
Acquire::Languages "none";
Acquire::Retries "3";
"""


def download(packages: Sequence[str], folder: Path, *, standalone: bool = False) -> None:
    """Fill `folder`, with the dependencies that the host lacks, or all if `standalone`."""
    folder.mkdir(exist_ok=True)
    status = "/dev/null" if standalone else "/var/lib/dpkg/status"
    with locked(_STATE):
        (_STATE / "lists" / "partial").mkdir(parents=True, exist_ok=True)
        (_STATE / "apt.conf").write_text(_CONFIG)
        apt = ["apt-get", "--config-file", _STATE / "apt.conf"]
        fetch = [
            *apt,
            f"-oDir::Cache::archives={folder}",
            f"-oDir::State::status={status}",
            *("install", "--download-only", "--reinstall", "--yes", *packages),
        ]
        # Absent lists and stale ones both show as a failure to download.
        if not any(_STATE.glob("lists/*Packages*")) or run(*fetch, check=False).returncode:
            run(*apt, "update")
            run(*fetch)


def extract(folder: Path, root: Path) -> None:
    """Put the files of the packages in `folder` under `root`. No maintainer script runs."""
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda deb: run("dpkg", "-x", deb, root), folder.glob("*.deb")))


def unpack(packages: Sequence[str], root: Path) -> None:
    """Unpack under `root`, with the dependencies that the host lacks."""
    with tempfile.TemporaryDirectory() as downloads:
        download(packages, Path(downloads))
        extract(Path(downloads), root)


def write_index(folder: Path) -> None:
    """Make a folder of packages a source that apt can install from."""
    entries = []
    for found in sorted(folder.glob("*.deb")):
        # apt writes an epoch's colon as %3a, and would read that back as part of a URL.
        deb = found.rename(found.with_name(found.name.replace("%", "")))
        control = run("dpkg-deb", "--field", deb).stdout.rstrip()
        digest = hashlib.sha256(deb.read_bytes()).hexdigest()
        entries.append(
            f"{control}\nFilename: ./{deb.name}\nSize: {deb.stat().st_size}\nSHA256: {digest}\n"
        )
    (folder / "Packages").write_text("\n".join(entries))
