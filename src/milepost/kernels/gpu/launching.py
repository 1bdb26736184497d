"""Lets a kernel's programs be set up while the one before it ends, since a pass is many short ones."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from milepost.accelerators import gpu_of


@functools.cache
def early_launch(device: torch.device) -> dict[str, Any]:
    """Arguments for a kernel that begins with `await_turn(EARLY)`, before it touches any memory."""
    return {"EARLY": True, "launch_pdl": True} if gpu_of(device).has_hopper_instructions else {"EARLY": False}


@triton.jit
def await_turn(EARLY: tl.constexpr):
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    """Into L2, which sees every later write, so it may come before `await_turn`. Only where `EARLY`."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )
