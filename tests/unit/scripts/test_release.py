"""`make release` with the real Helm and a real registry. A script stands in for the builder."""

import json
import shlex
import shutil
import subprocess
import sys
import tomllib
import urllib.request
from hashlib import sha256

import pytest
import yaml

from scripts.generate import ROOT
from tests.cluster.checkout import copy_checkout, make_release, programs_folder
from tests.cluster.machine.commands import run
from tests.cluster.machine.tools import tool
from tests.cluster.registry import Registry

VERSION = "1.2.3"
WORKFLOW = ROOT / ".github/workflows/release.yaml"


class User:
    """Has a checkout, Helm, and a path of their own in the registry."""

    def __init__(self, folder, registry):
        self.checkout = copy_checkout(folder / "checkout", VERSION)
        self.programs = programs_folder(folder / "bin")
        self.path = sha256(bytes(folder)).hexdigest()[:8]
        self.registry = f"{registry.address}/{self.path}"
        self._calls = folder / "calls"
        self._calls.touch()
        self.install("docker")

    def install(self, builder, fails_at="nothing"):
        program = self.programs / builder
        program.write_text(
            f'#!/bin/sh\necho {builder} "$@" >> {shlex.quote(str(self._calls))}\n'
            f'case "$*" in {fails_at}) exit 7;; esac\n'
        )
        program.chmod(0o755)

    def edit(self, name, old, new):
        path = self.checkout / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def release(self, **variables):
        defaults = {"REGISTRY": self.registry, "PLAIN_HTTP": "1"}
        return make_release(self.checkout, self.programs, **defaults | variables)

    def refusal(self, **variables):
        before = self.calls()
        result = self.release(**variables)
        assert result.returncode
        assert "Traceback" not in result.stderr
        assert self.calls() == before
        return result.stderr

    def calls(self):
        return self._calls.read_text().splitlines()

    def helm(self, *words):
        chart = (f"oci://{self.registry}/mptj", "--version", VERSION, "--plain-http")
        env = {"HOME": str(self.programs.parent)}
        return subprocess.run(
            [tool("helm"), *words, *chart], env=env, capture_output=True, text=True
        )


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture
def user(tmp_path, registry):
    return User(tmp_path, registry)


def test_the_chart_has_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((ROOT / "charts/mptj/Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (version, version)


def test_the_pushed_chart_names_the_pushed_images(user):
    values = user.checkout / "charts/mptj/values.yaml"
    before = values.read_text()
    result = user.release(REGISTRY=f"{user.registry}/", GIT_TAG=f"v{VERSION}")
    assert result.returncode == 0, result.stderr

    operator, trainer = (f"{user.registry}/mptj-{t}:{VERSION}" for t in ("operator", "trainer"))
    assert user.calls() == [
        f"docker build --platform=linux/amd64 --target operator --tag {operator} {user.checkout}",
        f"docker build --platform=linux/amd64 --target trainer --tag {trainer} {user.checkout}",
        f"docker push {operator}",
        f"docker push {trainer}",
    ]
    rendered = user.helm("template").stdout
    assert operator in rendered
    assert trainer in rendered
    assert "# -- The operator's pull policy." in user.helm("show", "values").stdout
    assert values.read_text() == before


@pytest.mark.parametrize(("builder", "flags"), [("podman", ""), ("buildah", "--layers ")])
def test_another_builder_is_found_or_named(user, builder, flags):
    user.install(builder)
    assert user.release(BUILDER=builder, BUILD_FLAGS="--platform=linux/arm64").returncode == 0
    (user.programs / "docker").unlink()
    assert user.release(OVERWRITE="1").returncode == 0

    calls = user.calls()
    assert calls[0].startswith(f"{builder} build {flags}--platform=linux/arm64 --target")
    assert calls[4].startswith(f"{builder} build {flags}--platform=linux/amd64 --target")
    assert calls[7] == f"{builder} push --tls-verify=false {user.registry}/mptj-trainer:{VERSION}"


def test_make_does_not_expand_a_dollar_sign(user):
    assert "The tag is v1.2.3$x," in user.refusal(GIT_TAG="v1.2.3$x")
    assert user.release(BUILD_FLAGS="--label 'a=b$c$(d)'").returncode == 0
    assert " --label a=b$c$(d) " in user.calls()[0]


@pytest.mark.parametrize("fails_at", ["nothing", "build*"])
def test_build_flags_are_not_printed(user, fails_at):
    user.install("docker", fails_at=fails_at)
    result = user.release(BUILD_FLAGS="--build-arg 'PASSWORD=open sesame'")
    assert "PASSWORD=open sesame" in user.calls()[0]
    assert "sesame" not in result.stdout + result.stderr
    assert " $BUILD_FLAGS --target operator " in result.stdout


def test_a_released_version_is_refused(user):
    assert user.release().returncode == 0
    assert f"already has {user.registry}/mptj:{VERSION}." in user.refusal()


@pytest.mark.parametrize(
    ("manifest_type", "config_type"),
    [
        ("oci.image.manifest.v1+json", "oci.image.config.v1+json"),
        ("docker.distribution.manifest.v2+json", "docker.container.image.v1+json"),
    ],
)
def test_an_image_without_a_chart_is_not_overwritten(
    user, registry, tmp_path, manifest_type, config_type
):
    config = tmp_path / sha256(b"{}").hexdigest()
    config.write_text("{}")
    registry.hold(f"{user.path}/mptj-trainer", [config])
    part = {"mediaType": f"application/vnd.{config_type}", "digest": f"sha256:{config.name}"}
    kind = f"application/vnd.{manifest_type}"
    manifest = {"schemaVersion": 2, "mediaType": kind, "config": part | {"size": 2}, "layers": []}
    url = f"http://{registry.address}/v2/{user.path}/mptj-trainer/manifests/{VERSION}"
    body = json.dumps(manifest).encode()
    request = urllib.request.Request(url, body, {"Content-Type": kind}, method="PUT")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    assert f"already has {user.registry}/mptj-trainer:{VERSION}." in user.refusal()


def test_a_registry_that_gives_no_answer_is_not_taken_for_empty(user):
    message = user.refusal(PLAIN_HTTP="0")
    assert "Could not tell whether" in message
    assert "PLAIN_HTTP=1" in message


@pytest.mark.parametrize(("step", "calls"), [("build*mptj-trainer*", 2), ("push*mptj-trainer*", 4)])
def test_nothing_follows_a_failure(user, step, calls):
    user.install("docker", fails_at=step)
    assert "exited with 7" in user.release().stderr
    assert len(user.calls()) == calls
    assert "not found" in user.helm("show", "chart").stderr


@pytest.mark.parametrize(
    "form",
    ["oci://{}", "http://{}", "{}/Team", "{}/mptj:1", "{}//a", "{}/a b", "/{}", "team", "a:99999"],
)
def test_a_malformed_registry_is_refused(user, form):
    (user.programs / "helm").unlink()
    assert "must be a host" in user.refusal(REGISTRY=form.format(user.registry))


@pytest.mark.parametrize(
    "registry_name", ["localhost", "hub:5000", "registry.example.test", "a-b.test:443/c_d/e.f--g"]
)
def test_a_well_formed_registry_passes_on_to_the_next_check(user, registry_name):
    (user.programs / "helm").unlink()
    assert "Could not find helm" in user.refusal(REGISTRY=registry_name)


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"REGISTRY": ""}, "Set REGISTRY"),
        ({"GIT_TAG": "v1.2.4"}, "The tag is v1.2.4, but pyproject.toml has 1.2.3"),
        ({"BUILDER": "kaniko"}, "must be docker, podman or buildah"),
        ({"BUILDER": "podman"}, "Could not find podman"),
        ({"OVERWRITE": "no"}, "must be 1 or 0"),
        ({"BUILD_FLAGS": "--label 'a"}, "BUILD_FLAGS must be quoted"),
    ],
)
def test_a_bad_variable_is_refused(user, variables, said):
    assert said in user.refusal(**variables)


@pytest.mark.parametrize(
    ("name", "old", "new", "said"),
    [
        ("charts/mptj/Chart.yaml", "\nversion: 1.2.3", "\nversion: 1.2.30", "has version 1.2.30"),
        ("charts/mptj/Chart.yaml", "appVersion: 1.2.3", 'appVersion: "1"', "has appVersion 1,"),
        ("charts/mptj/Chart.yaml", "appVersion: 1.2.3", "", "has no appVersion"),
        ("pyproject.toml", '"1.2.3"', '"1.2.3+local"', "can't name both"),
        ("charts/mptj/values.yaml", "    repository:", "    name:", "operator.image.repository"),
    ],
)
def test_a_bad_checkout_is_refused(user, name, old, new, said):
    user.edit(name, old, new)
    assert said in user.refusal()


def test_a_missing_builder_is_named(user):
    (user.programs / "docker").unlink()
    assert "Could not find docker, podman or buildah" in user.refusal()


def test_actionlint_accepts_the_workflows():
    run(tool("actionlint"), *WORKFLOW.parent.iterdir())


@pytest.mark.parametrize(("tag", "succeeds"), [(f"v{VERSION}", True), ("v1.2.4", False)])
def test_the_workflow_releases_only_the_tags_version(user, registry, tag, succeeds):
    step = yaml.safe_load(WORKFLOW.read_text())["jobs"]["release"]["steps"][-1]
    (user.programs / "make").symlink_to(shutil.which("make"))
    (user.programs / "python3").symlink_to(sys.executable)
    env = {"PATH": str(user.programs), "HOME": str(user.programs.parent), "PLAIN_HTTP": "1"}
    env |= {"HOST": registry.address, "GITHUB_REF_NAME": tag}
    env |= {"GITHUB_REPOSITORY_OWNER": user.path.upper()}
    bash = [shutil.which("bash"), "-ec", step["run"]]
    result = subprocess.run(bash, cwd=user.checkout, env=env, capture_output=True, text=True)
    assert (result.returncode == 0) == succeeds, result.stderr
    assert (user.helm("show", "chart").returncode == 0) == succeeds
