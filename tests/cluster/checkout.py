"""A copy of what `make release` reads, for tests to change and release."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.cluster.images import REPOSITORY
from tests.cluster.machine.tools import tool

_BESIDES_THE_IMAGES = ("Makefile", "Dockerfile", ".dockerignore", "charts", "scripts/release.py")


def copy_checkout(folder: Path, version: str) -> Path:
    in_images = re.findall(r"^!(.+)", (REPOSITORY / ".dockerignore").read_text(), re.M)
    for name in (*in_images, *_BESIDES_THE_IMAGES):
        source, copy = REPOSITORY / name, folder / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, copy)
    for name, line in (
        ("pyproject.toml", r'^(version = ")[^"]+'),
        ("charts/mptj/Chart.yaml", r"^((?:version|appVersion): ).+"),
    ):
        path = folder / name
        path.write_text(re.sub(line, rf"\g<1>{version}", path.read_text(), flags=re.M))
    return folder


def programs_folder(folder: Path) -> Path:
    """A folder with Helm, to which a test adds a builder."""
    folder.mkdir()
    (folder / "helm").symlink_to(tool("helm"))
    return folder


def make_release(
    checkout: Path, programs: Path, **variables: str
) -> subprocess.CompletedProcess[str]:
    """It finds only `programs`, and so neither this machine's Docker nor its logins."""
    make = shutil.which("make") or "make"
    settings = (f"{name}={value}" for name, value in variables.items())
    return subprocess.run(
        [make, "release", f"PYTHON={sys.executable}", *settings],
        cwd=checkout,
        env={"PATH": str(programs), "HOME": str(programs.parent)},
        capture_output=True,
        text=True,
    )
