"""docs/fields.md has the fields of status that users are pointed to, and not the operator's own."""

import re

from mptj_api.crd import schema_of
from mptj_api.spec import AnyJobSpec
from mptj_api.status import JobStatus
from scripts.generate import ROOT
from scripts.generators.fields import _ONE_ROW

FIELDS = ROOT / "docs/fields.md"
STATUS = schema_of(JobStatus)["properties"]


def documented():
    """Each row's text, by its path."""
    table = FIELDS.read_text().partition("\n## status\n")[2]
    rows = re.findall(r"^\| `([^`]+)` \|(.*)", table, re.MULTILINE)
    return {path.replace("[]", ""): text for path, text in rows}


def named_by_the_manual():
    """Paths after `status.`, and those in code spans that begin with a field of status alone."""
    chart = ROOT / "charts/mptj/files"
    pages = [ROOT / "README.md", chart / "alerts.yaml", *chart.glob("dashboards/*.json")]
    pages += {*ROOT.glob("docs/*.md")} - {FIELDS, ROOT / "docs/architecture.md"}
    text = re.sub(r"\[\*?\]", "", "\n".join(page.read_text() for page in pages))
    own = "|".join(STATUS.keys() - schema_of(AnyJobSpec)["properties"].keys())
    found = re.findall(rf"(?:\bstatus\.|`(?=(?:{own})\.))(\w+(?:\.\w+)*)", text)
    return {path for path in found if not path.endswith((".json", ".py"))}


def test_every_status_field_that_the_manual_names_is_documented():
    rows, named = documented(), named_by_the_manual()
    assert {"recovery.slowNodes", "rounds.log", "current.setup.recomputedBlocks"} <= named

    def is_documented(path):
        parent, _, name = path.rpartition(".")
        return path in rows or f"`{name}`" in rows.get(parent, "")

    assert sorted(path for path in named if not is_documented(path)) == []


def objects_in(node):
    node = node.get("items", node)
    yield node
    for child in node.get("properties", {}).values():
        yield from objects_in(child)


def test_every_rule_across_fields_is_told_in_a_description():
    """A description, of the object or of one of its fields, names all the fields of the rule."""
    untold, checked = [], 0
    for node in objects_in(schema_of(AnyJobSpec)):
        fields = node.get("properties", {})
        texts = [f"`{name}` {child.get('description')}" for name, child in fields.items()]
        for rule in node.get("x-kubernetes-validations", ()):
            if rule["rule"].startswith("!has(self.script) ||"):  # Told from `SCRIPT_MAY_SET`.
                continue
            named = {f"`{name}`" for name in fields if re.search(rf"\b{name}\b", rule["message"])}
            checked += len(named) > 1
            if not any(all(n in text for n in named) for text in (node["description"], *texts)):
                untold.append(rule["message"])
    assert (untold, checked > 10) == ([], True)


def test_a_field_with_no_row_is_named_in_its_parents_row():
    rows = dict(re.findall(r"^\| `([^`]+)` \|(.*)", FIELDS.read_text(), re.MULTILINE))
    spec = schema_of(AnyJobSpec)["properties"]
    for path in _ONE_ROW:
        node = {"properties": spec | spec["data"]["properties"] | STATUS}
        for name in path.split("."):
            node = node["properties"][name]
        fields = node.get("items", node)["properties"]
        assert [name for name in fields if f"`{name}`" not in rows[path]] == [], path


def test_the_operators_memory_is_in_the_crd_and_not_in_the_manual():
    for name in ("placement", "search", "size", "clocks", "nextSerial", "countedSerial"):
        assert (name in STATUS, name in documented()) == (True, False)
    assert [path for path in documented() if path.startswith("current.")] == ["current.setup"]
