"""`make release`: build and push both images, and a chart that names them. See docs/install.md.

It needs only the standard library, and reads make's variables from the environment.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHART = ROOT / "charts" / "mptj"
TARGETS = ("operator", "trainer")
BUILDERS = ("docker", "podman", "buildah")

_LABEL = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
# Docker takes a first part with neither a dot nor a port for an account on its own hub.
_HOST = rf"(?:localhost|{_LABEL}(?:\.{_LABEL})+|{_LABEL}(?=:))(?::(?P<port>[0-9]{{1,5}}))?"
_REGISTRY = re.compile(rf"{_HOST}(?:/[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*)*")
# Helm wants a semantic version, and an image's tag can't hold a `+`.
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+(?:-[0-9A-Za-z.-]+)?")
# How Helm 4 and Helm 3 complain of a tag that exists and is no chart.
_NOT_A_CHART = re.compile("could not load config with mediatype|minimum number of descriptors")


class ReleaseError(Exception):
    """The message names the cause and the cure."""


@dataclass(frozen=True)
class Release:
    registry: str
    version: str
    builder: str
    build_flags: list[str]
    plain_http: bool

    @property
    def chart(self) -> str:
        return f"{self.registry}/{CHART.name}"

    def repository(self, target: str) -> str:
        return f"{self.registry}/mptj-{target}"

    def refuse_to_overwrite(self) -> None:
        """A job is pinned to a tag, so pushing over one would mix two builds in its workers."""
        repositories = [*map(self.repository, TARGETS), self.chart]
        if found := [f"{each}:{self.version}" for each in repositories if self._exists(each)]:
            raise ReleaseError(
                f"The registry already has {', '.join(found)}. Jobs are pinned to their image's "
                "tag, so raise the version in pyproject.toml and Chart.yaml. If no cluster uses "
                "this version, as after a release that failed midway, add OVERWRITE=1."
            )

    def publish(self) -> None:
        """Push nothing until all is built, and the chart last, so that its images exist."""
        images = {target: f"{self.repository(target)}:{self.version}" for target in TARGETS}
        with tempfile.TemporaryDirectory(prefix="mptj-release-") as scratch:
            package = self._package_chart(Path(scratch))
            for target, image in images.items():
                self._build(target, image)
            for image in images.values():
                _run(*self._push_command, image)
            _run("helm", "push", str(package), f"oci://{self.registry}", *self._helm_flags)

    @property
    def install_command(self) -> str:
        words = ["helm install mptj", f"oci://{self.chart}", "--version", self.version]
        words += [*self._helm_flags, "--namespace mptj-system --create-namespace --wait"]
        return " ".join(words)

    @property
    def _helm_flags(self) -> list[str]:
        return ["--plain-http"] if self.plain_http else []

    @property
    def _build_command(self) -> list[str]:
        command = [self.builder, "build"]
        if Path(self.builder).name == "buildah":
            command.append("--layers")
        # The default is this machine's processor, and many laptops' differs from GPU nodes'.
        if not any(flag.startswith("--platform") for flag in self.build_flags):
            command.append("--platform=linux/amd64")
        return command

    @property
    def _push_command(self) -> list[str]:
        # Docker has no such flag: its daemon's settings list the registries without TLS.
        without_tls = self.plain_http and Path(self.builder).name != "docker"
        return [self.builder, "push", *(["--tls-verify=false"] if without_tls else [])]

    def _build(self, target: str, image: str) -> None:
        """Build one image. The user's flags are never printed, since they may hold a password."""
        start, end = self._build_command, ["--target", target, "--tag", image, str(ROOT)]
        flags = " $BUILD_FLAGS " if self.build_flags else " "
        _run(*start, *self.build_flags, *end, shown=shlex.join(start) + flags + shlex.join(end))

    def _exists(self, repository: str) -> bool:
        """Ask through Helm, which has the user's login and answers alike for every builder."""
        command = ["helm", "show", "chart", f"oci://{repository}", "--version", self.version]
        asked = subprocess.run([*command, *self._helm_flags], capture_output=True, text=True)
        if asked.returncode == 0 or _NOT_A_CHART.search(asked.stderr):
            return True
        if f":{self.version}: not found" in asked.stderr:
            return False
        raise ReleaseError(
            f"Could not tell whether {repository}:{self.version} exists. Helm said:\n"
            f"{asked.stderr.strip()}\n"
            "Check REGISTRY, and run `helm registry login`. For a registry without TLS, add "
            "PLAIN_HTTP=1. If yours denies access to repositories that don't exist yet, "
            "OVERWRITE=1 skips this check."
        )

    def _package_chart(self, scratch: Path) -> Path:
        chart = Path(shutil.copytree(CHART, scratch / CHART.name))
        # As text, so that `helm show values` keeps the comments.
        values = (chart / "values.yaml").read_text()
        for target in TARGETS:
            place = rf"^({target}:\n  image:\n(?:    .*\n)*?    repository:).*"
            values, count = re.subn(place, rf'\1 "{self.repository(target)}"', values, flags=re.M)
            if count != 1:
                raise ReleaseError(f"{CHART}/values.yaml must have {target}.image.repository.")
        (chart / "values.yaml").write_text(values)
        _run("helm", "package", str(chart), "--destination", str(scratch))
        return scratch / f"{CHART.name}-{self.version}.tgz"


def _run(*command: str, shown: str = "") -> None:
    shown = shown or shlex.join(command)
    print(f"+ {shown}", flush=True)
    if status := subprocess.run(command).returncode:
        raise ReleaseError(f"`{shown}` exited with {status}. No chart was pushed.")


def _registry(given: str) -> str:
    example = "as in `make release REGISTRY=registry.example.com/team`"
    if not given:
        raise ReleaseError(f"Set REGISTRY to where the images and the chart go, {example}.")
    match = _REGISTRY.fullmatch(given.removesuffix("/"))
    if not match or not 0 < int(match["port"] or 443) < 2**16:
        raise ReleaseError(
            f"REGISTRY is {given!r}, but must be a host with an optional port and path, in lower "
            f"case and with no scheme or tag, {example}."
        )
    return match[0]


def _version(git_tag: str) -> str:
    version: str = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    if not _VERSION.fullmatch(version):
        raise ReleaseError(
            f"pyproject.toml has the version {version}, which can't name both a chart and an "
            "image. Use a version such as 1.2.3 or 1.2.3-rc1."
        )
    chart = (CHART / "Chart.yaml").read_text()
    for key in ("version", "appVersion"):
        found = re.search(rf"^{key}: *[\"']?([^\s\"']+)", chart, re.M)
        if not found or found[1] != version:
            has = f"{key} {found[1]}" if found else f"no {key}"
            raise ReleaseError(
                f"Chart.yaml has {has}, but pyproject.toml has {version}. Make them equal."
            )
    if git_tag and git_tag != f"v{version}":
        raise ReleaseError(
            f"The tag is {git_tag}, but pyproject.toml has {version}. "
            f"Tag this commit v{version}, or change the version."
        )
    return version


def _builder(given: str) -> str:
    choices = "docker, podman or buildah"
    if given and Path(given).name not in BUILDERS:
        raise ReleaseError(f"BUILDER is {given!r}, but must be {choices}, or a path to one.")
    for candidate in [given] if given else BUILDERS:
        if shutil.which(candidate):
            return candidate
    raise ReleaseError(f"Could not find {given or choices}. Install it to build the images.")


def _switch(settings: Mapping[str, str], name: str) -> bool:
    if (value := settings.get(name, "")) not in ("", "0", "1"):
        raise ReleaseError(f"{name} is {value!r}, but must be 1 or 0.")
    return value == "1"


def _build_flags(given: str) -> list[str]:
    try:
        return shlex.split(given)
    except ValueError as error:
        raise ReleaseError(f"BUILD_FLAGS must be quoted as in a shell: {error}.") from None


def main(settings: Mapping[str, str]) -> None:
    release = Release(
        registry=_registry(settings.get("REGISTRY", "")),
        version=_version(settings.get("GIT_TAG", "")),
        builder=_builder(settings.get("BUILDER", "")),
        build_flags=_build_flags(settings.get("BUILD_FLAGS", "")),
        plain_http=_switch(settings, "PLAIN_HTTP"),
    )
    if not shutil.which("helm"):
        raise ReleaseError("Could not find helm. Install it to push the chart.")
    if not _switch(settings, "OVERWRITE"):
        release.refuse_to_overwrite()
    release.publish()
    print(f"\nReleased {release.version}. To install it:\n  {release.install_command}")


if __name__ == "__main__":
    try:
        main(os.environ)
    except ReleaseError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
