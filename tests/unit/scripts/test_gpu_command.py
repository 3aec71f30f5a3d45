"""`make gpu` without a card: its limits, its verdicts and its wheels."""

import os
import subprocess
import sys
import time
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts.gpu import parts, wheels
from tests.cluster.machine.commands import run

CASES = """
import pytest

def test_passes(): pass
def test_fails(): raise ValueError("the cause")
def test_skips(): pytest.skip("no card")
def test_dies(): __import__("os").abort()
"""


def python(code, *arguments):
    command = (sys.executable, "-c", code, *map(str, arguments))
    return subprocess.run(command, cwd=wheels.ROOT, capture_output=True, text=True)


@pytest.fixture
def cases(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.chdir(tmp_path)
    Path("test_cases.py").write_text(CASES)
    return lambda *more: parts.tests(time.monotonic() + 300, tmp_path, ["test_cases.py", *more])


def test_without_a_card_all_parts_fail_and_say_why():
    result = run("make", "-C", wheels.ROOT, "gpu", env={"CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert result.returncode
    assert result.stderr.count("finds no GPU, so nothing was run") == 3


def test_every_test_gets_a_verdict(cases, capsys):
    assert not cases()
    output = capsys.readouterr().out
    verdicts = dict(line.split("::")[1].split(": ", 1) for line in output.splitlines()[-4:])
    assert verdicts.pop("test_passes").startswith("1 passed")
    assert verdicts == {
        "test_fails": "FAILED",
        "test_skips": "FAILED: skipped",
        "test_dies": "FAILED",
    }
    assert "ValueError: the cause" in output


@pytest.mark.parametrize(("name", "passed"), [("passes", True), ("skips", False), ("none", False)])
def test_only_passes_make_a_success(cases, name, passed):
    assert cases("-k", name) is passed


def test_a_table_that_starts_too_late_still_reports_every_row(monkeypatch, capfd, tmp_path):
    # A start of an hour, as the table's own clock has it.
    slow_start = "import time; now = time.time; time.time = lambda: now() + 3600"
    (tmp_path / "sitecustomize.py").write_text(slow_start)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(wheels.ROOT)
    assert not parts.table(time.monotonic() + 300, ["--tiny"])
    assert capfd.readouterr().out.count("failed: TimeoutError: no time was left") == 12


def test_a_hang_is_ended_with_the_processes_that_left_its_session():
    hang = "setsid sh -c 'sleep 600 & echo $!; wait' & sleep 600"
    result = python(
        """
import subprocess, sys, time
from scripts.gpu.limits import ending_descendants, status_by

with ending_descendants():
    process = subprocess.Popen(sys.argv[1], shell=True, stdout=subprocess.PIPE)
    print(int(process.stdout.readline()), status_by(time.monotonic(), process))
""",
        hang,
    )
    pid, status = result.stdout.split()
    assert status == "None"
    assert not Path("/proc", pid).exists()


def test_wheels_over_the_limit_are_refused_and_the_old_ones_stay(tmp_path):
    downloads, folder = tmp_path / "downloads", tmp_path / "wheels"
    downloads.mkdir()
    (downloads / "small.whl").touch()
    wheels.keep(downloads, folder)
    with (downloads / "large.whl").open("w") as file:
        file.truncate(wheels.LIMIT_MIB * 2**20)
    with pytest.raises(SystemExit, match=r"take 60\.0 MiB.* The largest is large\.whl"):
        wheels.keep(downloads, folder)
    assert [path.name for path in folder.iterdir()] == ["small.whl"]


def test_only_what_the_machine_lacks_or_has_older_is_unpacked(tmp_path):
    for name, version in (("absent", "1.0"), ("pytest", "1000.0"), ("pyarrow", "9.0")):
        info = f"{name}-{version}.dist-info"
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(f"{info}/RECORD", "")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            wheel.writestr(f"{info}/METADATA", fields)
    wheels.unpack(tmp_path, site := tmp_path / "site")
    assert {path.stem for path in site.glob("*.py")} == {"absent", "pytest"}


def with_dependencies(names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate()]
    return found


def test_torch_transformers_and_the_wheels_are_all_that_it_imports():
    roots = ("torch", "transformers", Requirement(wheels.PYARROW).name, *wheels.WITH_DEPENDENCIES)
    present = with_dependencies(roots) | {"mptj", *wheels.ON_TORCH}
    absent = [
        module
        for module, owners in metadata.packages_distributions().items()
        if present.isdisjoint(map(canonicalize_name, owners))
    ]
    assert "s3fs" in absent
    result = python(
        """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import mptj_trainer.training.preload, benchmarks.h100, benchmarks.peers
import tests.conftest, tests.trainer.conftest, tests.trainer.test_gpu
from transformers import Trainer
""",
        *absent,
    )
    assert result.returncode == os.EX_OK, result.stderr
