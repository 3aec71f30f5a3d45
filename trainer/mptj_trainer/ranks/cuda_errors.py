"""What each error of CUDA, cuBLAS and NCCL says about its cause."""

import re
from enum import Enum, auto


class Kind(Enum):
    NODE = auto()
    """The GPU, its links, its driver or the node's set-up is broken. Another node may work."""
    PEER_ACCESS = auto()
    """The hardware is broken, or a kernel reached for memory of another GPU that was not there."""
    OLD_DRIVER = auto()
    START = auto()
    """The driver did not start: on a broken node, or in a process forked from one that uses it."""
    NO_KERNEL = auto()
    """The code was not built for this GPU."""
    DEVICE_MEMORY = auto()
    HOST_MEMORY = auto()
    KERNEL = auto()
    """Some earlier kernel went wrong, so the traceback says nothing about which."""
    CALL = auto()
    """This very call was refused."""


# The runtime (driver_types.h) and the driver (cuda.h) share their numbers and, nearly, their words.
_TOLD_APART = {
    2: (Kind.DEVICE_MEMORY, "out of memory"),
    3: (Kind.START, "initialization error"),
    34: (Kind.NODE, "CUDA driver is a stub library"),
    35: (Kind.OLD_DRIVER, "CUDA driver version is insufficient"),
    36: (Kind.OLD_DRIVER, "API call is not supported in the installed CUDA driver"),
    46: (Kind.NODE, "CUDA-capable device(s) is/are busy or unavailable"),
    53: (Kind.KERNEL, "unspecified launch failure in prior launch"),
    100: (Kind.NODE, "no CUDA-capable device is detected"),
    101: (Kind.NODE, "invalid device ordinal"),
    102: (Kind.NODE, "device doesn't have valid Grid license"),
    103: (Kind.NODE, "integrity checks failed"),
    127: (Kind.START, "startup failure in cuda runtime"),
    209: (Kind.NO_KERNEL, "no kernel image is available"),
    214: (Kind.NODE, "uncorrectable ECC error"),
    216: (Kind.NODE, "exclusive-thread device already in use"),
    220: (Kind.NODE, "uncorrectable NVLink error"),
    221: (Kind.NODE, "PTX JIT compiler library not found"),
    222: (Kind.OLD_DRIVER, "the provided PTX was compiled with an unsupported toolchain"),
    226: (Kind.PEER_ACCESS, "Invalid access of peer GPU memory over nvlink"),
    700: (Kind.KERNEL, "an illegal memory access"),
    702: (Kind.NODE, "the launch timed out"),
    710: (Kind.KERNEL, "device-side assert triggered"),
    714: (Kind.KERNEL, "hardware stack error"),
    715: (Kind.KERNEL, "an illegal instruction"),
    716: (Kind.KERNEL, "misaligned address"),
    717: (Kind.KERNEL, "operation not supported on global/shared address space"),
    718: (Kind.KERNEL, "invalid program counter"),
    719: (Kind.KERNEL, "unspecified launch failure"),
    721: (Kind.KERNEL, "tensor memory not completely freed"),
    802: (Kind.NODE, "system not yet initialized"),  # The fabric manager is not running.
    803: (Kind.NODE, "system has unsupported display driver"),
    804: (Kind.OLD_DRIVER, "forward compatibility was attempted"),
    805: (Kind.NODE, "MPS client failed to connect"),
    806: (Kind.NODE, "the remote procedural call between the MPS server"),
    807: (Kind.NODE, "MPS server is not ready"),
    808: (Kind.NODE, "the hardware resources required to create MPS client"),
    809: (Kind.NODE, "the hardware resources required to support device connections"),
    810: (Kind.NODE, "the MPS client has been terminated"),
    911: (Kind.NODE, "an async error has occured in external entity"),
    916: (Kind.NODE, "key rotation"),
    999: (Kind.NODE, "unknown error"),
}
_REFUSED_CALLS = (
    *(1, *range(4, 10), 12, 13, *range(16, 29), 31, 32, 37, 43, 44, 45, 49, 52, *range(65, 70), 98),
    *(200, 201, 202, 205, 206, 207, 208, *range(210, 214), 215, 217, 218, 219, 223, 224, 225),
    *(*range(300, 305), 400, 401, 402, 500, 600, 701, 703, 704, 705, 708, 709, 711, 712, 713, 720),
    *(800, 801, 811, 812, *range(900, 911), *range(912, 916)),
)
CUDA_CODES = dict.fromkeys(_REFUSED_CALLS, Kind.CALL) | {
    code: kind for code, (kind, _) in _TOLD_APART.items()
}
LIBRARY_RESULTS = {
    # cuBLAS can't make its handle on a GPU that is full, but says so of other things too.
    "CUBLAS_STATUS_NOT_INITIALIZED": Kind.CALL,
    "CUBLAS_STATUS_ALLOC_FAILED": Kind.DEVICE_MEMORY,
    "CUBLAS_STATUS_INVALID_VALUE": Kind.CALL,
    "CUBLAS_STATUS_ARCH_MISMATCH": Kind.NO_KERNEL,
    "CUBLAS_STATUS_MAPPING_ERROR": Kind.KERNEL,
    "CUBLAS_STATUS_EXECUTION_FAILED": Kind.KERNEL,
    "CUBLAS_STATUS_INTERNAL_ERROR": Kind.KERNEL,
    "CUBLAS_STATUS_NOT_SUPPORTED": Kind.CALL,
    "CUBLAS_STATUS_LICENSE_ERROR": Kind.CALL,  # torch does not name this one.
    "ncclUnhandledCudaError": Kind.KERNEL,
    "ncclSystemError": Kind.CALL,
    "ncclInternalError": Kind.CALL,
    "ncclInvalidArgument": Kind.CALL,
    "ncclInvalidUsage": Kind.CALL,
    "ncclRemoteError": Kind.CALL,
}
# torch, NCCL and cuDNN put some errors in words of their own, which say more than a code beside.
_OWN_WORDS = {
    Kind.OLD_DRIVER: "NVIDIA driver on your system is too old",
    Kind.START: "CUDA driver initialization failed",
    Kind.NODE: (
        "fallen off the bus|GPU is lost|No CUDA GPUs|Found no NVIDIA driver|CUDA unknown error"
        "|uncorrectable (ECC|NVLink)|no CUDA-capable device|busy or unavailable"
    ),
    Kind.HOST_MEMORY: "Failed to (CUDA host alloc|malloc)|HOST_ALLOCATION_FAILED",
}
CODE_MAY_CAUSE = re.compile(
    "initialization (error|failed)|invalid device ordinal|No CUDA GPUs|no CUDA-capable device"
    "|busy or unavailable|already in use|CUDA unknown error"
)
"""Faults of a node that a script can also bring about, by a fork or by the wrong device."""
_FAILED_ALLOCATION = re.compile(
    r"Failed to CUDA (calloc|malloc)|CUDA out of memory|ALLOC_FAILED|DEVICE_ALLOCATION_FAILED"
)
_NUMBERED = re.compile(r"(?:Cuda failure |already set an error\? Error |^CudaError: .*\()(\d+)")
_WORDED = re.compile(r"(?:CUDA (?:driver )?error: |Triton Error \[CUDA\]: |Cuda failure ')(.*)")


def kind_of(text: str) -> Kind | None:
    """The kind of the error in some text, if it is one of the GPU's libraries'."""
    for kind, words in _OWN_WORDS.items():
        if re.search(words, text):
            return kind
    if numbered := _NUMBERED.search(text):
        return CUDA_CODES.get(int(numbered[1]), Kind.CALL)
    if worded := _WORDED.search(text):
        for kind, words in _TOLD_APART.values():
            if worded[1].startswith(words):
                return kind
    if _FAILED_ALLOCATION.search(text):
        return Kind.DEVICE_MEMORY
    results = (kind for name, kind in LIBRARY_RESULTS.items() if name in text)
    return next(results, Kind.CALL if worded else None)
