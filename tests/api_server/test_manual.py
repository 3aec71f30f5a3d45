"""Every manifest and Helm command in the manual and the examples, against the API server.

A YAML block is the chart's values if its first line is `# values.yaml`. It is a job if it has our
kind, or if all its keys are fields of the spec; such a fragment is laid over a minimal job.
"""

import json
import re
import shlex

import pytest
import yaml
from pydantic.alias_generators import to_camel

from mptj_api import names
from mptj_api.spec import JobSpec, Manifest
from mptj_api.spec.documents import read_documents
from mptj_operator.config import Config
from tests.api_server.harness import CHART, IMAGES, ROOT, SYSTEM
from tests.api_server.jobs import manifest

PLACES = ("*.md", "docs/*.md", "benchmarks/README.md", "tests/*/README.md")
PAGES = sorted(page for place in PLACES for page in ROOT.glob(place) if page.stem != "CHANGELOG")
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
SPEC_FIELDS = set(map(to_camel, JobSpec.model_fields))
ALTERNATIVES = [
    ("model", "uri", "preset"),
    ("model", "fromCheckpoint", "preset"),
    ("training", "epochs", "steps"),
]
VALUES_MARK = "# values.yaml"
RELEASED_CHART = "oci://example.test/mptj"
ARGO_CD_SETTING = "resource.customizations."


def blocks(*languages):
    for page in PAGES:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            if block[1] in languages:
                line = text.count("\n", 0, block.start()) + 1
                yield f"{page.relative_to(ROOT)}:{line}", block[2]


def as_job(document):
    if not isinstance(document, dict):
        return None
    if document.get("kind") == names.KIND:
        return document
    spec = document["spec"] if document.keys() == {"spec"} else document
    if not spec.keys() <= SPEC_FIELDS:
        return None
    job = manifest(**spec)
    for part, given, replaced in ALTERNATIVES:
        if given in spec.get(part, {}) and replaced not in spec[part]:
            del job["spec"][part][replaced]
    return job


def jobs():
    files = (
        (str(p.relative_to(ROOT)), p.read_text()) for p in sorted(ROOT.glob("examples/**/*.yaml"))
    )
    for where, text in (*files, *blocks("yaml")):
        if not text.startswith(VALUES_MARK):
            documents = (root.value for root in read_documents(text.encode())[0])
            for job in filter(None, map(as_job, documents)):
                yield pytest.param(job, id=where)


def helm_commands():
    for where, text in blocks("sh", "bash", "shell", "console", ""):
        for line in text.replace("\\\n", " ").splitlines():
            if command := re.match(r"\s*(?:\$ )?(?:\S*/)?helm (.*)", line):
                filled = re.sub(r"\$\{?\w+\}?", "example.test", command[1])
                yield pytest.param(shlex.split(filled, comments=True), id=where)


def values_files():
    for where, text in blocks("yaml"):
        if text.startswith(VALUES_MARK):
            yield pytest.param(text, id=where)


JOBS, COMMANDS, VALUES = list(jobs()), list(helm_commands()), list(values_files())


@pytest.fixture(scope="module")
def images(harness, tmp_path_factory):
    free_form = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    for kind in ("ServiceMonitor", "PrometheusRule"):
        harness.define("monitoring.coreos.com/v1", kind, free_form)
    path = tmp_path_factory.mktemp("manual") / "images.json"
    path.write_text(json.dumps(IMAGES))
    return path


def accept_release(harness, *arguments):
    """Helm renders it, the API server takes each object, and the operator its settings."""
    release = json.loads(harness.plane.helm(*arguments, "--dry-run=server", "-ojson").stdout)
    objects = [each for each in yaml.load_all(release["manifest"], yaml.CSafeLoader) if each]
    for namespace in {each["metadata"].get("namespace", SYSTEM) for each in objects}:
        if not harness.get(f"/api/v1/namespaces/{namespace}"):
            harness.add_namespace(namespace)
    apply = ("apply", "--server-side", "--force-conflicts", "--dry-run=server", "-f", "-")
    harness.plane.kubectl(*apply, input=release["manifest"])
    (settings,) = (o["data"]["config.yaml"] for o in objects if "config.yaml" in o.get("data", {}))
    assert Config.model_validate(yaml.safe_load(settings)).pools


def test_each_kind_of_example_is_found():
    assert {job.id.split("/")[0].split(":")[0] for job in JOBS} >= {"examples", "docs"}
    assert COMMANDS
    assert VALUES


def test_no_yaml_block_escapes_by_a_misspelt_field_or_a_missing_mark():
    checked = {each.id for each in (*JOBS, *VALUES)}
    assert [
        where
        for where, text in blocks("yaml", "yml")
        if where not in checked
        and not text.startswith(ARGO_CD_SETTING)
        and not all("kind" in document for document in yaml.safe_load_all(text))
    ] == []


@pytest.mark.parametrize("job", JOBS)
def test_a_manifest_is_accepted(harness, job):
    Manifest.model_validate(job)
    job = job | {"metadata": job["metadata"] | {"namespace": "default"}}
    harness.try_to_create(job)


@pytest.mark.parametrize("text", VALUES)
def test_values_are_accepted(harness, images, tmp_path, text):
    path = tmp_path / "values.yaml"
    path.write_text(text)
    accept_release(harness, "upgrade", "mptj", CHART, "-n", SYSTEM, "-f", images, "-f", path)


@pytest.mark.parametrize("words", COMMANDS)
def test_a_helm_command_is_accepted(harness, images, words):
    """The reader's own values file is played by one that names the images.

    A released chart is played by the checkout's, with that file.
    """
    if RELEASED_CHART in words:
        version = yaml.safe_load((CHART / "Chart.yaml").read_text())["version"]
        assert words[words.index("--version") + 1] == version
        words = [str(CHART) if word == RELEASED_CHART else word for word in words]
        words += ["--values", "images.yaml"]
    verb, *rest = (
        images if word.endswith(".yaml") else CHART if ROOT / word == CHART else word
        for word in words
    )
    if verb == "uninstall":
        assert "mptj" in harness.plane.helm(verb, *rest, "--dry-run").stdout
    else:
        assert verb in ("install", "upgrade"), "teach this test the command"
        accept_release(harness, "upgrade", "--install", *rest)
