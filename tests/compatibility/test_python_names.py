"""Every name that the release offered still imports from its old path, and takes its arguments."""

import ast
import importlib
import inspect
import re
import sys
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

import pytest
from pydantic import BaseModel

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


def call_problems(name, now, positional, keywords, optional):
    """Why a call with all the old arguments, or with only the required ones, would go wrong."""
    signature = inspect.signature(now)
    try:
        bound = signature.bind(*positional, **{each: each for each in keywords})
        signature.bind(**{each: each for each in (*positional, *keywords) if each not in optional})
    except TypeError as error:
        yield f"{name}: {error}"
        return
    if any(bound.arguments.get(each) != each for each in positional):
        yield f"{name}: its arguments were {positional}, and are {signature}"


def function_problems(name, node, now, *, method=False):
    arguments = node.args
    positional = [each.arg for each in arguments.args]
    optional = positional[len(positional) - len(arguments.defaults) :]
    pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    optional += [each.arg for each, default in pairs if default]
    if method and not any(ast.unparse(each) == "staticmethod" for each in node.decorator_list):
        positional = positional[1:]
        now = now if inspect.ismethod(now) else now.__get__(object())
    keywords = [each.arg for each in arguments.kwonlyargs]
    yield from call_problems(name, now, positional, keywords, optional)


def class_problems(name, node, now):
    fields = [(n, each) for n, each in definitions(node.body) if isinstance(each, ast.AnnAssign)]
    fields = [(n, each) for n, each in fields if "ClassVar" not in ast.unparse(each.annotation)]
    names, optional = [n for n, _ in fields], [n for n, each in fields if each.value]
    if issubclass(now, BaseModel):
        yield from (f"{name}.{each} is gone" for each in names if each not in now.model_fields)
    elif fields and not any(n == "__init__" for n, _ in definitions(node.body)):
        inherited = list(getattr(now.__base__, "__dataclass_fields__", ()))
        yield from call_problems(name, now, inherited + names, [], optional)
    for member, each in definitions(node.body):
        if member in names:
            continue
        if not hasattr(now, member):
            yield f"{name}.{member} is gone"
        elif isinstance(each, FUNCTIONS) and callable(getattr(now, member)):
            yield from function_problems(
                f"{name}.{member}", each, getattr(now, member), method=True
            )


def problems(module, tree):
    now = importlib.import_module(module)
    for name, node in definitions(tree.body):
        if not hasattr(now, name):
            yield f"{module}.{name} is gone"
        elif isinstance(node, ast.ClassDef):
            yield from class_problems(f"{module}.{name}", node, getattr(now, name))
        elif isinstance(node, FUNCTIONS):
            yield from function_problems(f"{module}.{name}", node, getattr(now, name))


def test_all_that_the_release_offered_still_works():
    released = modules(release.checkout())
    del released[ONLY_FOR_ITS_EFFECTS]
    assert len(released) > 100
    assert [problem for each in released.items() for problem in problems(*each)] == []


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
