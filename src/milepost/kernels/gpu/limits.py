"""What a kernel may ask of this GPU."""

import functools
from typing import Any

import torch


@functools.cache
def shared_memory_bytes(device: torch.device) -> int:
    """Per program. Triton's interpreter, on a CPU, has none."""
    gpu: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return int(gpu.shared_memory_per_block_optin) if gpu else 0


@functools.cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def is_hopper_or_later(device: torch.device) -> bool:
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)
    )
