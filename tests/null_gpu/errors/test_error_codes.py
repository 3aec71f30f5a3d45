"""Every code in NVIDIA's own headers, as torch raises it, is classified on purpose."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mptj_trainer.ranks.cuda_errors import CUDA_CODES, LIBRARY_RESULTS, Kind

NVIDIA = Path(torch.__file__).parents[1] / "nvidia"
REASONS = {
    Kind.NODE: "GpuFault",
    Kind.OLD_DRIVER: "GpuFault",
    Kind.START: "GpuFault",
    Kind.DEVICE_MEMORY: "OutOfMemory",
}
# In a process of its own: a driver that has started here would be of no use in a forked rank.
WALK = """
import os, sys, torch, torch.distributed as dist
from mptj_trainer.ranks.faults import ending_for
from tests.null_gpu.faults import set_faults

def collective():
    dist.all_reduce(x, group=dist.new_group(backend="nccl"))

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
x = torch.ones(8, 8, device="cuda")
torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
calls = {
    "cuda": torch.cuda.synchronize,
    "reserve": lambda: torch.empty(2**30, device="cuda"),
    "cublas": lambda: x @ x,
    "nccl_init": collective,
}
for case in sys.argv[1:]:
    kind, code = case.split("=")
    set_faults(**{kind: code})
    try:
        calls[kind]()
    except Exception as error:
        ending = ending_for(error, 1)
        old = bool(ending.old_driver) and "too old" in ending.message
        print("RAISED", case, ending.reason, ending.echo, old, flush=True)
    set_faults(**{kind: 0})
os._exit(0)
"""


def declared(header, prefix):
    text = next(NVIDIA.glob(f"*/include/{header}")).read_text()
    found = re.findall(rf"^\s+({prefix}\w+)\s*=\s*(\d+)", text, re.MULTILINE)
    return {name: int(code) for name, code in found if int(code)}


RUNTIME = declared("driver_types.h", "cudaError")
DRIVER = declared("cuda.h", "CUDA_ERROR_")
CUBLAS = declared("cublas_api.h", "CUBLAS_STATUS_")
NCCL = {
    name: code
    for name, code in declared("nccl.h", "nccl").items()
    if re.search("Error$|Invalid", name)
}


@pytest.fixture(scope="module")
def raised(tmp_path_factory):
    """The reason, the echo and whether the driver is called too old, by planted fault."""
    codes = {"cuda": RUNTIME, "reserve": DRIVER, "cublas": CUBLAS, "nccl_init": NCCL}
    cases = [f"{kind}={code}" for kind, named in codes.items() for code in named.values()]
    own = {"RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
    own["NULL_GPU_FAULTS"] = str(tmp_path_factory.mktemp("faults"))
    walk = subprocess.run(
        [sys.executable, "-c", WALK, *cases],
        env=os.environ | own,
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert walk.returncode == 0, walk.stderr
    lines = [line.split()[1:] for line in walk.stdout.splitlines() if line.startswith("RAISED")]
    return {case: (reason, echo == "True", old == "True") for case, reason, echo, old in lines}


def expected(kind, echo=False):
    return REASONS.get(kind, "Crashed"), echo, kind is Kind.OLD_DRIVER


def test_no_code_is_left_to_chance():
    assert set(CUDA_CODES) == {*RUNTIME.values(), *DRIVER.values()}
    assert set(LIBRARY_RESULTS) == {*CUBLAS, *NCCL}


def test_each_code_of_the_runtime_and_the_driver_gets_its_reason(raised):
    wanted = {f"cuda={code}": expected(CUDA_CODES[code]) for code in RUNTIME.values()}
    # The null GPU's driver has the runtime's words, and so none for codes that it alone has.
    shared = set(DRIVER.values()) & set(RUNTIME.values())
    wanted |= {f"reserve={code}": expected(CUDA_CODES[code]) for code in shared}
    assert {case: raised.get(case) for case in wanted} == wanted


def test_each_result_of_cublas_and_nccl_gets_its_reason(raised):
    wanted = {f"cublas={code}": expected(LIBRARY_RESULTS[name]) for name, code in CUBLAS.items()}
    for name, code in NCCL.items():
        wanted[f"nccl_init={code}"] = expected(LIBRARY_RESULTS[name], name == "ncclRemoteError")
    assert {case: raised.get(case) for case in wanted} == wanted


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("ECCUncorrectable", "GpuFault"),
        ("NvlinkUncorrectable", "GpuFault"),
        ("Contained", "Crashed"),
        ("SystemNotReady", "GpuFault"),
        ("SystemDriverMismatch", "GpuFault"),
        ("InsufficientDriver", "GpuFault"),
        ("Unknown", "GpuFault"),
        ("MemoryAllocation", "OutOfMemory"),
        ("IllegalAddress", "Crashed"),
        ("Assert", "Crashed"),
    ],
)
def test_the_codes_that_clusters_see(raised, name, reason):
    assert raised[f"cuda={RUNTIME[f'cudaError{name}']}"][0] == reason
