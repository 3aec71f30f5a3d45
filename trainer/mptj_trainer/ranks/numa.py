"""Binding a rank to the CPUs of its GPU's NUMA node, so that its host memory is near the GPU too.

torchrun's `--numa-binding` needs the `numactl` program, fails the rank if it can't bind, and binds
to however few of the node's CPUs the pod's cpuset has.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_BUSY_THREADS = 4
"""The loop, the backward pass, NCCL's proxy and the reader of batches."""


def bind(local_rank: int, local_size: int, *, needs_all_cpus: bool) -> None:
    """Bind every thread of this process, unless that would leave the rank short of CPUs.

    This starts CUDA, so call it only in a rank. With `needs_all_cpus` the rank must keep its whole
    share of the worker's CPUs. Where /sys or the kernel does not allow binding, nothing changes.
    """
    with suppress(OSError, ValueError):
        allowed = os.sched_getaffinity(0)
        near = [_cpus_near(index) & allowed for index in range(local_size)]
        own, share = near[local_rank], max(len(allowed) // local_size, 1)
        needed = share if needs_all_cpus else min(share, _BUSY_THREADS)
        if own != allowed and len(own) >= needed * near.count(own):
            for thread in Path("/proc/self/task").iterdir():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), own)


def _cpus_near(gpu_index: int) -> set[int]:
    """The CPUs of a GPU's NUMA node, or all of the machine's if the kernel knows of no node."""
    gpu: Any = torch.cuda.get_device_properties(gpu_index)  # The stubs lack the PCI fields.
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    spans = (_PCI_DEVICES / address / "local_cpulist").read_text().split(",")
    bounds = ([int(number) for number in span.split("-")] for span in spans)
    return {cpu for ends in bounds for cpu in range(ends[0], ends[-1] + 1)}
