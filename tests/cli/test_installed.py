"""The distribution, installed away from the checkout."""

import os
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from scripts.generate import ROOT
from tests.cli.command import ENVIRONMENT

PIP = (sys.executable, "-m", "pip", "--quiet")
ALONE = ("--no-deps", "--no-build-isolation")


def call(*command, **options):
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | ENVIRONMENT, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(*PIP, "wheel", *ALONE, "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_trains_the_quickstart(wheel, tmp_path):
    """The new environment borrows this one's libraries, but not its link to the checkout."""
    python = tmp_path / "venv/bin/python"
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    call(*PIP, "--python", python, "install", *ALONE, wheel)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    where = call(python, "-c", "import mptj_trainer; print(mptj_trainer.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)

    job = yaml.safe_load((ROOT / "examples/quickstart.yaml").read_text())
    job["spec"]["training"]["steps"] = 5
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    assert "Finished 5 steps" in call(tmp_path / "venv/bin/mptj", "run", "job.yaml", cwd=tmp_path)
    assert (tmp_path / "output/quickstart/model/model.safetensors").exists()


def test_the_wheel_holds_every_source_file_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = {
        path.relative_to(package.parent).as_posix()
        for package in (*ROOT.glob("*/mptj_*"), ROOT / "client/mptj")
        for path in (*package.rglob("*.py"), package / "py.typed")
    }
    assert packed == sources
