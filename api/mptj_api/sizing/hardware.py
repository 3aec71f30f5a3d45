"""The GPU catalogue. Peaks are dense BF16: data sheets often print twice that, with sparsity."""

import re
from collections.abc import Iterable

from pydantic import Field

from mptj_api.wire import Record

GIB = 2**30


class Gpu(Record):
    """One model of GPU."""

    name: str
    memory_gib: float = Field(gt=0)
    """Memory of one card."""
    bf16_tflops: float | None = Field(default=None, gt=0)
    """Dense BF16 peak. Without it, no MFU is reported."""
    fp8: bool = False
    """Whether it has FP8 matrix units."""
    device_pattern: str | None = None
    """A regular expression for the name that the driver gives it."""
    source: str = ""
    """Where the figures come from."""

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * GIB)


def _gpu(name: str, memory_gib: int, tflops: float, fp8: bool, device: str, source: str) -> Gpu:
    return Gpu(
        name=name,
        memory_gib=memory_gib,
        bf16_tflops=tflops,
        fp8=fp8,
        device_pattern=device,
        source=source,
    )


# Memory is what the driver reports, to the nearest GiB: an L40S "48 GB" has 46,068 MiB. NVIDIA's
# names are those listed in https://github.com/NVIDIA/open-gpu-kernel-modules (595.45.04).
_TABLES = "https://github.com/stas00/ml-engineering/blob/744d01e/compute/accelerator/README.md"
_TITAN = "https://github.com/pytorch/torchtitan/blob/b5bcd76/torchtitan/tools/utils.py"
_MEASURED = f"{_TABLES} https://github.com/modal-labs/modal-client/pull/2797"
_NVL = f"{_TITAN} https://github.com/fastfetch-cli/fastfetch/issues/1658"
_B200 = (
    "https://github.com/stas00/ml-engineering/blob/0074473/compute/accelerator/README.md "
    "https://docs.vultr.com/inference-cookbook/cuda/getting-started/hardware-overview"
)

CATALOGUE: dict[str, Gpu] = {
    gpu.name: gpu
    for gpu in (
        _gpu("a100-40gb", 40, 312, False, r"\bA100-(SXM4|PCIE)-40GB$", _MEASURED),
        _gpu("a100-80gb", 80, 312, False, r"\bA100(-SXM4-80GB| 80GB PCIe)$", _MEASURED),
        _gpu("b200", 179, 2250, True, r"\bB200$", _B200),
        _gpu("h100", 80, 989, True, r"H100 80GB HBM3$", _MEASURED),
        _gpu("h100-nvl", 93, 835, True, r"H100 NVL$", _NVL),
        _gpu("h100-pcie", 80, 756, True, r"H100 PCIe$", _TABLES),
        _gpu("h200", 140, 989, True, r"\bH200$", _TABLES),
        _gpu("l40s", 45, 362, True, r"L40S$", _MEASURED),
        _gpu("mi300x", 192, 1307, True, r"MI300X( OAM| VF)?$", _TABLES),
    )
}


def identify(device_name: str, own: Iterable[Gpu] = ()) -> Gpu | None:
    """The entry for a device, by the driver's name for it. A user's own entries come first."""
    for gpu in (*own, *CATALOGUE.values()):
        if gpu.device_pattern and re.search(gpu.device_pattern, device_name):
            return gpu
    return None
