"""Starts SGLang, unmodified, on a CPU build of PyTorch and without its compiled kernels.

It runs in SGLang's environment, in the place of `python -m sglang.launch_server`.
"""

import os
import runpy
import sys
import types

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Nothing is compiled at run time.

import numpy as np
import torch

# torchvision's compiled library does not load beside this PyTorch, and its import then misses two operators.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")


class Absent(types.ModuleType):
    """PyPI lacks SGLang's CPU kernels. Each becomes a function that raises, so nothing is ever faked."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name} is not installed")

        return absent


for module in ("sgl_kernel", "sgl_kernel.mamba"):
    sys.modules[module] = Absent(module)
# Qwen-VL's processor imports Qwen3.5, which looks these up. They get no implementation, so a call raises.
for operator in (
    "fused_sigmoid_mul",
    "fused_qk_gemma_rmsnorm",
    "fused_qk_gemma_rmsnorm_with_gate",
    "fused_qkvzba_split_reshape_cat_contiguous",
):
    torch.library.define(f"sgl_kernel::{operator}_cpu", "(Tensor a) -> Tensor")


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def noise(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """For the compiled hash behind `sampling_seed`. It repeats by seed and position, as a GPU's does."""
    streams = map(np.random.default_rng, zip(seeds.tolist(), positions.tolist(), strict=True))
    return torch.from_numpy(
        np.stack([s.integers(2**32, size=len(columns), dtype=np.uint32) for s in streams])
    )


if "--enable-return-routed-experts" in sys.argv:  # Only CUDA can pin the buffer that holds them.
    from sglang.srt.mem_cache.pool_host import common

    common._cuda_host_register = lambda *_: None

if "--enable-lora" in sys.argv:  # Nor the offsets and scales of an adapter's products.

    def unpinned(factory):
        return lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor

if gpu := os.environ.get("FP8_AS_ON"):
    import sglang_fp8_products

    sglang_fp8_products.install(gpu)

if __name__ == "__main__":  # The workers that it spawns run only the lines above.
    runpy.run_module("sglang.launch_server", run_name="__main__")
