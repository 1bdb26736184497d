"""All that differs between makers and generations of GPU. The rest of `torch.cuda` is the same on ROCm."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from milepost.accelerators import cuda_driver

_AMPERE, _HOPPER, _BLACKWELL = (8, 0), (9, 0), (10, 0)


class Gpu(NamedTuple):
    """Its defaults are those of Triton's interpreter, on a CPU."""

    name: str = "CPU"
    is_amd: bool = False
    capability: tuple[int, int] = (0, 0)
    """NVIDIA's. AMD's numbers mean something else."""
    processors: int = 1
    shared_memory_bytes: int = 0
    """For one program of a kernel."""

    @property
    def runs_kernels(self) -> bool:
        return self.is_amd or self.capability >= _AMPERE

    @property
    def has_hopper_instructions(self) -> bool:
        """Bulk copies, early launches, and the FP8 products that Milepost's kernels are written for."""
        return self.capability >= _HOPPER

    @property
    def has_block_scaled_products(self) -> bool:
        return self.capability >= _BLACKWELL

    def lacks(self) -> list[str]:
        """What is turned off on it, at a cost in speed alone."""
        of_hopper = ["bulk copies in products", "the early launch of kernels"]
        return of_hopper * (not self.has_hopper_instructions) + ["cuda-ipc"] * self.is_amd


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu()
    found: Any = torch.cuda.get_device_properties(device)
    common = Gpu(found.name, processors=found.multi_processor_count)
    if _is_rocm():
        return common._replace(is_amd=True, shared_memory_bytes=found.shared_memory_per_block)
    capability, shared_bytes = (found.major, found.minor), found.shared_memory_per_block_optin
    return common._replace(capability=capability, shared_memory_bytes=shared_bytes)


def visible_gpus() -> tuple[str, ...]:
    """Those of this process, by the names under which `showing` hands them to another."""
    count, visible = torch.cuda.device_count(), next(filter(None, map(os.environ.get, _variables())), None)
    names = [name.strip() for name in visible.split(",")] if visible else list(map(str, range(count)))
    return tuple(names[:count])


def showing(gpus: Sequence[str]) -> dict[str, str]:
    """The environment of a process that is to see these alone."""
    return dict.fromkeys(_variables(), ",".join(gpus))


def free_bytes_of_another(gpu: int) -> int:
    """Of one that this process does not compute on. On ROCm, asking costs it a context's memory."""
    return torch.cuda.mem_get_info(gpu)[0] if _is_rocm() else cuda_driver.free_bytes(gpu)


def has_cuda_ipc() -> bool:
    return not _is_rocm() and torch.cuda.is_available() and cuda_driver.has_driver()


def _variables() -> list[str]:
    """The first that is set prevails."""
    return ["HIP_VISIBLE_DEVICES"] * _is_rocm() + ["CUDA_VISIBLE_DEVICES"]


def _is_rocm() -> bool:
    return torch.version.hip is not None
