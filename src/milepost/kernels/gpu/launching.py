"""Lets a kernel's programs be set up while the one before it ends, since a pass is many short ones."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from milepost.kernels.gpu.limits import is_hopper_or_later


@functools.cache
def early_launch(device: torch.device) -> dict[str, Any]:
    """Arguments for a kernel that begins with `await_turn(EARLY)`, before it touches any memory."""
    return {"EARLY": True, "launch_pdl": True} if is_hopper_or_later(device) else {"EARLY": False}


@triton.jit
def await_turn(EARLY: tl.constexpr):
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
