"""Tab in a real bash, with the script that `mptj --show-completion` prints."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.cli.command import MPTJ

_PRESS_TAB = """
eval "$(mptj --show-completion)"
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
PYTHONPROFILEIMPORTTIME=1 _mptj_completion mptj
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("mptj p", ["plan", "prepare"]),
        ("mptj export --st", ["--step"]),
        ("mptj --version va", ["validate"]),
        ("mptj run jo", []),  # With no offer, bash completes the names of files.
    ],
)
def test_bash_completes_a_line_with_no_slow_import(line, offered):
    env = os.environ | {"PATH": f"{Path(MPTJ).parent}:{os.environ['PATH']}"}
    command = ["bash", "--norc", "-c", _PRESS_TAB, "bash", *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, env=env, check=True)
    assert result.stdout.split() == offered
    imported = {each.rpartition("|")[2].strip() for each in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "kubernetes", "mptj_api.spec"}
