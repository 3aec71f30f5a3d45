"""Getting images into containerd, without moving the large layers more than once."""

import io
import json
import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path

from tests.cluster.images import Image, Images
from tests.cluster.machine.cache import cached, fingerprint
from tests.cluster.machine.commands import ClusterError, run
from tests.cluster.machine.daemon import Daemon
from tests.cluster.machine.tools import tool

_LARGE_LAYER_BYTES = 20 * 2**20


def seed_store(images: Images) -> Path:
    """A containerd root, in the cache, in which the large layers of `images` are unpacked."""
    blobs = {blob for image in images.all() for blob in image.blobs()}
    large = sorted(blob.name for blob in blobs if blob.stat().st_size > _LARGE_LAYER_BYTES)
    folder = images.trainer.layout.with_name(f"seed-{fingerprint(large)}")
    return cached(str(folder), lambda new: _fill_seed(new, images)) / "root"


def clone_store(seed: Path, root: Path) -> None:
    """Layers never change, so they are hard-linked where possible. The databases are copied."""
    root.parent.mkdir(parents=True, exist_ok=True)
    if run("cp", "--archive", "--link", seed, root, check=False).returncode:
        shutil.rmtree(root, ignore_errors=True)
        run("cp", "--archive", seed, root)
    for database in root.glob("*/*.db"):
        database.unlink()
        shutil.copy(seed / database.relative_to(root), database)


def import_images(images: Sequence[Image], root: Path, socket: Path) -> None:
    """Send the containerd at `socket` the images, less the blobs that its `root` has."""
    held = root / "io.containerd.content.v1.content/blobs/sha256"
    missing = {b for image in images for b in image.blobs() if not (held / b.name).exists()}
    index = {"schemaVersion": 2, "manifests": [_descriptor(image) for image in images]}
    documents = {"oci-layout": {"imageLayoutVersion": "1.0.0"}, "index.json": index}
    command = [str(tool("ctr")), f"--address={socket}", "-n", "k8s.io", "images", "import", "-"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as ctr:
        try:
            with tarfile.open(fileobj=ctr.stdin, mode="w|") as archive:
                for name, document in documents.items():
                    member, content = tarfile.TarInfo(name), json.dumps(document).encode()
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
                for blob in missing:
                    archive.add(blob, f"blobs/sha256/{blob.name}")
        except BrokenPipeError:
            pass  # ctr has left, and its status says whether that is bad
        errors = ctr.communicate()[1]
    if ctr.returncode:
        raise ClusterError(f"containerd did not import the images: {errors.decode()}")


def _descriptor(image: Image) -> dict[str, object]:
    return {
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "digest": image.manifest_digest,
        "size": image.blobs()[0].stat().st_size,
        "annotations": {"io.containerd.image.name": image.name},
    }


def _fill_seed(folder: Path, images: Images) -> None:
    config = folder / "containerd.toml"
    config.write_text(
        f"version = 2\nroot = {json.dumps(str(folder / 'root'))}\n"
        'disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
    )
    containerd = Daemon(folder, "containerd")
    containerd.start(
        *("unshare", "--mount", "--net", "--propagation=private"),
        *("sh", "-c", 'mount -t tmpfs tmpfs /run && exec "$@"', "sh"),
        *(tool("containerd"), "--config", config),
    )
    try:
        containerd.wait_until(lambda: "successfully booted" in containerd.log.read_text())
        socket = Path(f"/proc/{containerd.pid}/root/run/containerd/containerd.sock")
        import_images(images.all(), folder / "root", socket)
    finally:
        containerd.stop()
