"""Finding the cluster's processes among the host's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


def children(parent: int) -> list[int]:
    return [pid for pid, status in _read_all("status") if f"\nPPid:\t{parent}\n" in status]


def of_pod(uid: str) -> list[int]:
    """The processes of a pod's containers, known by the hosts file that the kubelet gives them."""
    mount = f"/pods/{uid}/etc-hosts /etc/hosts "
    return [pid for pid, mounts in _read_all("mountinfo") if mount in mounts]


def using(folder: Path) -> list[int]:
    """The processes whose command line or mounts name something in `folder`."""
    texts = [*_read_all("cmdline"), *_read_all("mountinfo")]
    return sorted({pid for pid, text in texts if f"{folder}/" in text})


def _read_all(name: str) -> Iterator[tuple[int, str]]:
    for pid in sorted(int(folder.name) for folder in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(OSError):
            yield pid, Path(f"/proc/{pid}/{name}").read_text(errors="replace")
