"""mypy sees the fields that a copy of a record is given."""

import re
import subprocess
import sys

from scripts.generate import ROOT

PROGRAM = """\
from mptj_api.status import JobStatus
from mptj_api.status.public import Totals
from mptj_operator.planning.draft import Draft

def change(status: JobStatus, draft: Draft) -> None:
    status.but(round=1, totals=Totals(), pool=None).but()
    status.but(totals={"Crashed": 1})  # wrong
    status.but(rund=1)  # wrong
    status.clocks.but(kept_seconds="long")  # wrong
    draft.update(workers=2)
    draft.update(workers=None)  # wrong
    draft.update_round(stop="yes")  # wrong
    draft.update_placement(serials=[""])  # wrong
"""


def test_a_wrong_field_or_type_is_an_error(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", f"--cache-dir={tmp_path}/cache", program]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = [n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
    assert [int(n) for n in re.findall(r"program.py:(\d+): error", said)] == wrong, said
