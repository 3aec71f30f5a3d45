"""The Python names that the manual lists, and the old paths of modules."""

import ast
import importlib
import re
import sys
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

import pytest

from mptj_api.old_names import MOVED
from scripts.generate import ROOT
from tests.cluster.machine.commands import run
from tests.compatibility import release
from tests.unit.operator.world import training

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
ONLY_FOR_ITS_EFFECTS = "mptj_trainer.preload"


def modules(root):
    """By name. Each is parsed, not imported."""
    found = {}
    for package in release.PACKAGES:
        for path in (root / package).rglob("*.py"):
            parts = path.relative_to(root / package).with_suffix("").parts
            found[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_text())
    return found


def definitions(body):
    """The names without an underscore that some statements define, each with its statement."""
    for node in body:
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            names = [node.name]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = [
                n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)
            ]
        else:
            continue
        if names == ["__all__"]:
            names = ast.literal_eval(node.value)
        yield from ((name, node) for name in names if name == "__init__" or name[0] != "_")


@pytest.mark.parametrize(
    "statement",
    [
        "from mptj_operator.snapshot import *; Note, Snapshot, Contact",
        "from mptj_operator import planner; planner.plan",
        "from mptj_cli.watch import watch",
        "from mptj_api.protocol import *; Message, Reason, Report",
        "import mptj_trainer.agent.worker, mptj_trainer.channel as old; old.Event",
        f"import {ONLY_FOR_ITS_EFFECTS}, sys; sys.modules['torch']",
    ],
)
def test_an_old_path_works_as_a_programs_first_import(statement):
    assert run(sys.executable, "-c", statement).returncode == 0


def test_a_patch_at_an_old_path_reaches_todays_code(monkeypatch):
    monkeypatch.setattr("mptj_operator.resize.PAYBACK", 7)
    assert importlib.import_module("mptj_operator.planning.resize").PAYBACK == 7


def test_a_name_that_never_was_is_still_an_error():
    with pytest.raises(ImportError):
        exec("from mptj_operator.snapshot import Nothing")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("mptj_operator.nothing")


def test_due_still_asks_and_sets_a_timer():
    draft = importlib.import_module("mptj_operator.draft").Draft(training(1).observation())
    assert (draft.due(draft.now), draft.due(draft.now, 5)) == (True, False)
    assert draft.plan().wake_at == draft.now + timedelta(seconds=5)


def test_no_two_classes_or_types_share_a_name():
    homes = defaultdict(list)
    for module, tree in modules(ROOT).items():
        for name, node in definitions(tree.body):
            if re.fullmatch(r"[A-Z]\w*[a-z]\w*", name) and "__all__" not in ast.unparse(node)[:7]:
                homes[name].append(module)
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}


def test_the_manuals_public_names_import_from_todays_paths():
    page = Path(ROOT, "docs/python.md").read_text()
    rows = re.findall(r"^\| `(mptj_[\w.]+)` \| (.*?) \|", page, re.MULTILINE)
    assert len(rows) > 5
    for module, names in rows:
        assert module in modules(ROOT)
        for name in re.findall(r"`(\w+)`", names):
            assert name in vars(importlib.import_module(module)), (module, name)
            assert name not in MOVED.get(module, ())


def test_todays_code_imports_nothing_by_an_old_path():
    imported = {
        path
        for tree in modules(ROOT).values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for each in node.names
        for path in (node.module, f"{node.module}.{each.name}")
    }
    assert imported & (MOVED.keys() - modules(ROOT).keys()) == set()
