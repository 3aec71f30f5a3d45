"""What a process needs to run on the null GPU: a CUDA wheel of torch, and the library."""

import os
import re
import sys
from importlib.metadata import distribution
from pathlib import Path

from tests.cluster.machine.cache import CACHE, cached, fingerprint
from tests.cluster.machine.commands import run

ACTIVE = "NULL_GPU"
"""The variable that is set in processes on the null GPU."""

_SOURCES = Path(__file__).with_name("library")
_CONSTRAINTS = Path(__file__).parents[2] / "constraints.txt"
_STOOD_IN_FOR = re.compile(r"__cuda|cuda|cublas|nccl")
_LEFT_REAL = re.compile(
    r"cudaGetError|nccl(GetErrorString|GetLastError|GetVersion)|cublasLtGetVersion"
    r"|__cuda(Register|Unregister)"
)
_DRIVER_FUNCTION = re.compile(
    r"(?:CUDAAPI |^\s*#define cu\w+\s+(?:__CUDA_API_\w+\()?)(cu\w+)", re.MULTILINE
)


def variables() -> dict[str, str]:
    """The environment to add. The first call on a machine installs about 5 GB."""
    packages, own = _cuda_torch()
    library = _library(packages)
    kernels = CACHE / f"null-gpu-kernels-{fingerprint(packages)}"
    paths = [os.environ.get("PYTHONPATH"), None if own else str(packages)]
    return {
        ACTIVE: "1",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "LD_PRELOAD": str(library / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(library),
        "TRITON_LIBCUDA_PATH": str(library),
        "TRITON_CACHE_DIR": str(kernels / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(kernels / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def _cuda_torch() -> tuple[Path, bool]:
    """The folder of packages that has a CUDA build of torch, and whether it is this Python's."""
    torch = distribution("torch")
    own = Path(str(torch.locate_file("")))
    if (own / "torch/lib/libtorch_cuda.so").exists():
        return own, True
    # Unlike `==`, this does not match the same release's `+cpu` build.
    wanted = f"torch==={torch.version.partition('+')[0]}"

    def install(folder: Path) -> None:
        print(f"Installing a CUDA build of {wanted} into {folder}", file=sys.stderr)
        pip = (sys.executable, "-m", "pip", "install")
        run(*pip, "--constraint", _CONSTRAINTS, "--target", folder, wanted)

    return cached(f"cuda-torch-{fingerprint(wanted, sys.version_info[:2])}", install), False


def _library(packages: Path) -> Path:
    headers = packages / "nvidia/cu13/include"

    def build(folder: Path) -> None:
        names = _torch_imports(packages) | {
            *_DRIVER_FUNCTION.findall((headers / "cuda.h").read_text())
        }
        (succeed := folder / "succeed.c").write_text(
            "".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in sorted(names))
        )
        # The runtime's wheel lacks crt/, which Triton's has.
        includes = (f"-I{headers}", f"-I{packages}/triton/backends/nvidia/include")
        output = ("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1")
        run("gcc", "-O1", "-pthread", *includes, *output, *_SOURCES.glob("*.c"), succeed, "-ldl")
        (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")

    sources = [path.read_bytes() for path in (*sorted(_SOURCES.iterdir()), Path(__file__))]
    return cached(f"null-gpu-{fingerprint(packages, sources)}", build)


def _torch_imports(packages: Path) -> set[str]:
    """The functions of NVIDIA's libraries that torch links to. Those not in library/ succeed."""
    parts = ("torch_cuda", "c10_cuda", "torch_python", "torch_cpu")
    files = [packages / f"torch/lib/lib{part}.so" for part in parts]
    listing = run("nm", "--dynamic", "--undefined-only", *files).stdout
    names = re.findall(r"^\s+[Uw] (\w+)", listing, re.MULTILINE)
    return {name for name in names if _STOOD_IN_FOR.match(name) and not _LEFT_REAL.match(name)}
