"""Building the Dockerfile's images with buildah, from no registry."""

import json
import os
import platform
import re
import shlex
import shutil
import sys
import tomllib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.machine import debian
from tests.cluster.machine.cache import CACHE, cached, fingerprint, locked
from tests.cluster.machine.commands import run
from tests.cluster.machine.tools import fetch, tool

REPOSITORY = Path(__file__).resolve().parents[2]

# Python, apt, and the programs that Debian's packages take for granted.
_BASE_PACKAGES = (
    *("base-files", "base-passwd", "bash", "coreutils", "dash", "diffutils", "findutils", "grep"),
    *("gzip", "libc-bin", "mawk", "netbase", "perl-base", "sed", "apt", "python3-venv"),
)
_BASE_IMAGE = "localhost/mptj-base"
# The packages' files are there already, so that dpkg can run. It then installs them properly.
_BASE_RECIPE = """
FROM scratch
COPY . /
ENV PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin
RUN DEBIAN_FRONTEND=noninteractive dpkg --install --force-depends \
--force-unsafe-io /run/debs/*.deb \\
 && rm -rf /usr/share/doc /usr/share/info /usr/share/locale /usr/share/man \\
 && echo 'deb [trusted=yes] file:/run/debs ./' > /etc/apt/sources.list \\
 && echo force-unsafe-io > /etc/dpkg/dpkg.cfg.d/no-sync
CMD ["env", "--ignore-signal=CHLD", "sleep", "infinity"]
"""
_WORKSHOPS_KEPT = 3


@dataclass(frozen=True)
class Image:
    """An image in an OCI layout. Its tag changes with its content."""

    repository: str
    layout: Path
    manifest_digest: str

    @property
    def tag(self) -> str:
        return self.manifest_digest.removeprefix("sha256:")[:12]

    @property
    def name(self) -> str:
        return f"{self.repository}:{self.tag}"

    def blobs(self) -> list[Path]:
        """The files of its manifest, its configuration and its layers, in that order."""
        manifest = self._blob(self.manifest_digest)
        content = json.loads(manifest.read_text())
        parts = [content["config"], *content["layers"]]
        return [manifest, *(self._blob(part["digest"]) for part in parts)]

    def _blob(self, digest: str) -> Path:
        return self.layout / "blobs" / digest.replace(":", "/")


@dataclass(frozen=True)
class Images:
    operator: Image
    trainer: Image
    sandbox: Image
    """Holds a pod's namespaces open, in place of Kubernetes' `pause`."""

    def all(self) -> tuple[Image, ...]:
        return self.operator, self.trainer, self.sandbox


def build_images(source: Path = REPOSITORY) -> Images:
    """Build a checkout with today's Dockerfile, unless the same files have been built before."""
    with _workshop() as workshop:
        return workshop.images_of(source)


@contextmanager
def offline_buildah(program: Path, registry: str) -> Iterator[list[str]]:
    """Write a `buildah` that has the layers of `build_images`, and yield the flags of its builds.

    The names that it gives to images of `registry` are removed afterwards.
    """
    with _workshop() as workshop:
        workshop.write_program(program)
        machine = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
        try:
            yield [*workshop.offline_flags, f"--platform=linux/{machine}"]
        finally:
            workshop.forget(registry)


@contextmanager
def _workshop() -> Iterator["_Workshop"]:
    with ThreadPoolExecutor() as pool:
        builder = pool.submit(fetch, "buildah", "netavark")
        added = _packages_of_dockerfile()
        key = fingerprint(_BASE_PACKAGES, _BASE_RECIPE, added)
        base = cached(f"base/{key}", lambda new: _download_base(added, new))
        requirements = _requirements()
        key = fingerprint(base, requirements, (REPOSITORY / "constraints.txt").read_text())
        folder = cached(f"images/{key}", lambda new: _download_wheels(base, requirements, new))
        builder.result()
    with locked(CACHE / "images"):
        os.utime(folder)
        _prune_workshops()
        yield _Workshop(folder, base)


class _Workshop:
    """The wheels, buildah's storage and the finished images, for one set of dependencies."""

    def __init__(self, folder: Path, base: Path) -> None:
        self._folder, self._base = folder, base
        self._layout = folder / "oci"
        self._policy = folder / "policy.json"
        self._policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
        helpers = json.dumps([str(tool("netavark").parent)])
        (folder / "containers.conf").write_text(f"[engine]\nhelper_binaries_dir = {helpers}\n")
        (folder / "registries.conf").touch()
        (folder / "pip.conf").write_text(
            "[global]\nno-index = true\nfind-links = /run/wheels\n"
            "disable-pip-version-check = true\n"
        )

    def images_of(self, source: Path) -> Images:
        sandbox = self._build_base()

        def build(record: Path) -> None:
            for target in ("operator", "trainer"):
                (record / target).write_text(self._build(target, source).manifest_digest)

        record = cached(f"{self._folder}/built/{_fingerprint_of_build(source)}", build)
        operator, trainer = (
            Image(f"localhost/mptj-{target}", self._layout, (record / target).read_text())
            for target in ("operator", "trainer")
        )
        return Images(operator, trainer, sandbox)

    @property
    def offline_flags(self) -> list[str]:
        """With these, the Dockerfile builds from what has been downloaded."""
        return [
            *self._build_flags,
            f"--build-arg=BASE_IMAGE={_BASE_IMAGE}",
            f"--volume={self._base}/offered:/run/debs:ro",
            f"--volume={self._folder}/wheels:/run/wheels:ro",
            f"--volume={self._folder}/pip.conf:/etc/pip.conf:ro",
        ]

    def write_program(self, path: Path) -> None:
        """Write a script that runs this buildah. Only its `push` has the host's network."""
        push = [*self._command(), "push", f"--signature-policy={self._policy}"]
        path.write_text(
            f"#!/bin/sh\nexport PATH={shlex.quote(os.environ['PATH'])}\n"
            f'if [ "$1" = push ]; then shift; exec {shlex.join(push)} "$@"; fi\n'
            f'exec {shlex.join(self._command("--net"))} "$@"\n'
        )
        path.chmod(0o755)

    def forget(self, registry: str) -> None:
        listed = self._buildah("images", "--format={{.Name}}:{{.Tag}}").split()
        if names := [name for name in listed if name.startswith(f"{registry}/")]:
            self._buildah("rmi", *names)

    def _build_base(self) -> Image:
        """Make the Dockerfile's BASE_IMAGE. Asleep, it also serves as the pod sandbox."""
        if sandbox := self._exported("sandbox"):
            return sandbox
        recipe = self._folder / "base.Dockerfile"
        recipe.write_text(_BASE_RECIPE)
        self._buildah(
            *("build", *self._build_flags, "-f", recipe, "-t", _BASE_IMAGE),
            f"--volume={self._base}/installed:/run/debs:ro",
            self._base / "root",
        )
        return self._export(_BASE_IMAGE, "sandbox")

    def _build(self, target: str, source: Path) -> Image:
        name = f"localhost/mptj-{target}"
        self._buildah(
            *("build", *self.offline_flags, "--layers", "--target", target, "-t", name),
            f"--file={REPOSITORY}/Dockerfile",
            source,
        )
        return self._export(name, target)

    @property
    def _build_flags(self) -> list[str]:
        return [
            f"--signature-policy={self._policy}",
            "--isolation=chroot",
            "--pull=never",
            # buildah's default limits may be more than we are allowed.
            "--ulimit=nofile=1024:1024",
            "--ulimit=nproc=4096:4096",
        ]

    def _export(self, name: str, target: str) -> Image:
        push = ("push", f"--signature-policy={self._policy}", "--disable-compression", name)

        # A push to a layout gzips every layer that is not there yet in plain form, which for
        # torch takes half a minute each time. A push to a folder gives us the plain form.
        def add_plain_layers(scratch: Path) -> None:
            self._buildah(*push, f"dir:{scratch}")
            blobs = self._layout / "blobs/sha256"
            blobs.mkdir(parents=True, exist_ok=True)
            for blob in scratch.glob("?" * 64):
                blob.rename(blobs / blob.name)

        recipe = fingerprint((REPOSITORY / "Dockerfile").read_text())
        cached(f"{self._folder}/plain-{target}-{recipe}", add_plain_layers)
        self._buildah(*push, f"oci:{self._layout}:{target}")
        image = self._exported(target)
        assert image, f"buildah left no {target} in {self._layout}"
        return image

    def _exported(self, target: str) -> Image | None:
        index = self._layout / "index.json"
        for entry in json.loads(index.read_text())["manifests"] if index.exists() else []:
            if entry.get("annotations", {}).get("org.opencontainers.image.ref.name") == target:
                return Image(f"localhost/mptj-{target}", self._layout, entry["digest"])
        return None

    def _buildah(self, *args: object) -> str:
        return run(*self._command("--net"), *args).stdout

    def _command(self, *namespaces: str) -> list[str]:
        # Its mounts, and what it keeps outside its storage, go with this mount namespace.
        private = 'mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /var/lib && exec "$@"'
        return [
            *("unshare", "--mount", *namespaces, "--propagation=private"),
            *("sh", "-c", private, "sh"),
            *("env", f"CONTAINERS_CONF={self._folder}/containers.conf", str(tool("buildah"))),
            f"--root={self._folder}/storage",
            f"--runroot={self._folder}/run",
            "--storage-driver=overlay",
            f"--registries-conf={self._folder}/registries.conf",
        ]


def _fingerprint_of_build(source: Path) -> str:
    """Hash the Dockerfile, and the files of `source` that its .dockerignore lets in."""
    rules = (source / ".dockerignore").read_text()
    roots = [source / name for name in re.findall(r"^!(.+)", rules, re.M)]
    paths = sorted(path for root in roots for path in (root, *root.rglob("*")))
    files = [
        (str(path.relative_to(source)), path.read_bytes())
        for path in paths
        if path.is_file() and "__pycache__" not in path.parts
    ]
    return fingerprint((REPOSITORY / "Dockerfile").read_text(), rules, files)


def _packages_of_dockerfile() -> list[str]:
    lists = re.findall(r'^ARG \w+_PACKAGES="(.*)"', (REPOSITORY / "Dockerfile").read_text(), re.M)
    return " ".join(lists).split()


def _download_base(added: list[str], folder: Path) -> None:
    """A Debian root with Python, and a source from which the Dockerfile's apt-get can install."""
    root = folder / "root"
    debian.download(_BASE_PACKAGES, folder / "installed", standalone=True)
    debian.extract(folder / "installed", root)
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    (root / "etc/nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files dns\n")
    (root / "usr/bin/awk").symlink_to("mawk")
    debian.download([*_BASE_PACKAGES, *added], folder / "offered", standalone=True)
    debian.write_index(folder / "offered")


def _requirements() -> list[str]:
    config = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    return [
        *config["build-system"]["requires"],
        *config["project"]["dependencies"],
        *config["project"]["optional-dependencies"]["trainer"],
        *config["project"]["optional-dependencies"]["trackers"],
    ]


def _download_wheels(base: Path, requirements: list[str], folder: Path) -> None:
    """Download out here, where pip has this machine's settings, for the image's interpreter."""
    run(
        *(sys.executable, "-m", "pip", "--python", base / "root/usr/bin/python3", "download"),
        *("--dest", folder / "wheels", "--constraint", REPOSITORY / "constraints.txt"),
        *requirements,
    )


def _prune_workshops() -> None:
    folders = [path for path in (CACHE / "images").iterdir() if path.is_dir()]
    for folder in sorted(folders, key=lambda path: path.stat().st_mtime)[:-_WORKSHOPS_KEPT]:
        (folder / ".complete").unlink(missing_ok=True)
        shutil.rmtree(folder)
