"""What a kernel may ask of this GPU."""

import functools
from typing import Any

import torch


@functools.cache
def shared_memory_bytes(device: torch.device) -> int:
    """Per program. Triton's interpreter, on a CPU, has none."""
    gpu: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return int(gpu.shared_memory_per_block_optin) if gpu else 0
