"""What this machine can compute in, and how much memory it has left."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from milepost.accelerators import gpu_of
from milepost.config import Config, ModelConfig
from milepost.errors import InputError, RunError

_INLINE_COPY_BYTES = 2**16
"""CUDA takes a copy this small at once, from any memory, and pinning it would only cost time."""
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def choose_device(config: ModelConfig) -> torch.device:
    gpu = _current_gpu() if config.device != "cpu" else None
    if gpu and gpu_of(gpu).runs_kernels:
        return gpu
    if config.device == "cuda":
        fault = _too_old(gpu) if gpu else "PyTorch sees no GPU"
        raise InputError(f'model.device is "cuda", but {fault}. Set it to "cpu" or "auto".')
    return torch.device("cpu")


def describe_limits(config: ModelConfig) -> str | None:
    """What this machine's GPU cannot do, and the run therefore goes without."""
    if not (gpu := _current_gpu() if config.device != "cpu" else None):
        return None
    if not (found := gpu_of(gpu)).runs_kernels:
        return f"The GPU is not used, because {_too_old(gpu)}."
    lacks = found.lacks()
    return f"Turned off on the {found.name}, which lacks them: {', '.join(lacks)}." if lacks else None


def _current_gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def _too_old(gpu: torch.device) -> str:
    return f"the kernels need an Ampere GPU or a later one, and this is a {gpu_of(gpu).name}"


def make_current(device: torch.device) -> None:
    """Each thread has its own current GPU, on which kernels are launched."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def choose_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    """Under a low precision, it is that of all but the quantised products."""
    return DTYPES.get(config.precision, torch.bfloat16 if has_bf16(device.type) else torch.float32)


@functools.cache
def has_bf16(device_type: str) -> bool:
    """Whether bf16 products have instructions of their own. Emulated, they are far slower than fp32."""
    return device_type == "cuda" or torch.cpu._is_avx512_bf16_supported()


def describe(device: torch.device, dtype: torch.dtype) -> str:
    precision = "bf16" if dtype == torch.bfloat16 else "fp32"
    if device.type == "cuda":
        return f"{gpu_of(device).name} in {precision}"
    threads = torch.get_num_threads()
    return f"{threads} CPU thread{'s' * (threads > 1)} in {precision}"


def wait_for_stream(device: torch.device) -> None:
    """Call it before a blocking copy. A copy that does the waiting stalls every other thread's launches."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def staged(values: ArrayLike, device: torch.device) -> Tensor:
    """A copy on the host, which `device` can take with `non_blocking=True` however busy its stream is."""
    tensor = torch.tensor(np.asarray(values))
    return tensor.pin_memory() if device.type == "cuda" and tensor.nbytes > _INLINE_COPY_BYTES else tensor


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        gc.collect()  # An earlier run in this process may still hold its tensors.
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = [psutil.virtual_memory().available]
    for path in map(Path, _CONTAINER_LIMITS):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free.append(int(limit) - psutil.Process().memory_info().rss)
    return int(min(free))


@contextmanager
def explaining_out_of_memory(config: Config | None = None) -> Iterator[None]:
    sizes = "train.tokens_per_microbatch, rollout.kv_cache_tokens or rollout.max_running_requests"
    if config and config.diffusion:
        sizes = "diffusion.samples_per_pass"
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"The GPU ran out of memory. Lower {sizes}. "
            "These save memory too: train.recompute_activations = true, "
            f'rollout.take_turns = true, and train.optimizer_state = "host" or "disk".\n{error}'
        ) from error
