"""Whether NCCL has RDMA in this pod, and if not, why. NCCL itself says so only in debug logs."""

import ctypes
import os
import resource
from contextlib import suppress
from pathlib import Path

_DEVICES = Path("/dev/infiniband")
_VERBS_LIBRARY = "libibverbs.so.1"
_ADAPTERS = Path("/sys/class/infiniband")
_LEAST_LOCKED_BYTES = 64 * 2**20
"""Above the 64 KiB and 8 MiB that a runtime has when nobody has set a limit for RDMA."""
_CAP_IPC_LOCK = 14


def locked_memory_shortfall() -> str:
    """Why NCCL would choose RDMA here and then fail to register its buffers; else empty."""
    if not _devices():
        return ""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    enough = limit == resource.RLIM_INFINITY or limit >= _LEAST_LOCKED_BYTES or _may_lock_any()
    if enough or os.environ.get("NCCL_NET"):  # A network that the user names is left to NCCL.
        return ""
    return (
        f"RDMA needs locked memory, and the pod may lock only {limit // 1024} KiB. Set "
        "LimitMEMLOCK=infinity for the nodes' container runtime; IPC_LOCK helps only root."
    )


def why_on_sockets() -> str:
    """Empty if NCCL has RDMA. Ask after a collective, when it has chosen."""
    if os.environ.get("NCCL_NET", "").lower() == "socket":
        return "NCCL_NET asks for that. Unset it to use RDMA."
    # NCCL and its plugins keep open the devices that they use, and close the others.
    if _open_files() & _devices():
        return ""
    if not _devices():
        return (
            f"The pod has no RDMA device in {_DEVICES}. If the nodes have InfiniBand, RoCE or EFA, "
            "ask for it in the pool's resources.perWorker."
        )
    try:
        ctypes.CDLL(_VERBS_LIBRARY)
    except OSError:
        return f"The image has no {_VERBS_LIBRARY}. Build it with the default VERBS_PACKAGES."
    if any(path.resolve().name == "efa" for path in _ADAPTERS.glob("*/device/driver")):
        return "EFA needs AWS's NCCL plugin, and none is in use. Use the image trainer-efa."
    if os.environ.get("NCCL_IB_DISABLE", "0") != "0":
        return "NCCL_IB_DISABLE asks for that. Unset it to use RDMA."
    return (
        "NCCL uses none of the pod's RDMA devices. Check that a port is active, and that "
        "NCCL_IB_HCA admits it; NCCL_DEBUG=INFO logs what NCCL found."
    )


def _devices() -> set[Path]:
    return set(_DEVICES.glob("uverbs*"))


def _open_files() -> set[Path]:
    files = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # It was closed meanwhile.
            files.add(descriptor.readlink())
    return files


def _may_lock_any() -> bool:
    """A capability that a pod adds is in effect only for root."""
    effective = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    return bool(int(effective, 16) >> _CAP_IPC_LOCK & 1)
