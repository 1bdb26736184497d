"""The decoder's arithmetic: Triton on a GPU, plain PyTorch elsewhere."""

import dataclasses

import torch

from milepost.kernels.products import add_product, fast_product, linear
from milepost.kernels.protocol import (
    Attention,
    Cache,
    Heads,
    Kernels,
    ReplannedAttention,
    Segments,
    enumerate_runs,
    starts_of,
)

__all__ = [
    "Attention",
    "Cache",
    "Heads",
    "Kernels",
    "ReplannedAttention",
    "Segments",
    "add_product",
    "enumerate_runs",
    "fast_product",
    "linear",
    "select_kernels",
    "starts_of",
]


# MKL picks a function's implementation on its first call. When threads make that call together, one of them
# can get a version that is off by thousands of ulps (pytorch/pytorch#188792), so make it here, on one thread.
for _function in (torch.exp, torch.cos, torch.sin):
    _function(torch.ones(1))


def select_kernels(device: torch.device, *, exact: bool = True) -> Kernels:
    """The kernels for a device. Unless `exact`, products may depend on the batch."""
    if device.type == "cuda":
        from milepost.kernels.gpu import KERNELS
    else:
        from milepost.kernels.plain import KERNELS
    return KERNELS if exact else dataclasses.replace(KERNELS, product=fast_product)
