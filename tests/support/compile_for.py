"""Compiles, for a GPU that is not here, each kernel that a bf16 model of a real width would launch on it."""

import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from milepost import accelerators
from milepost.accelerators import Gpu

GPUS = {
    "A10": (GPUTarget("cuda", 86, 32), Gpu("A10", False, (8, 6), 72, 99 * 1024)),
    "H100": (GPUTarget("cuda", 90, 32), Gpu("H100", False, (9, 0), 132, 227 * 1024)),
    "B200": (GPUTarget("cuda", 100, 32), Gpu("B200", False, (10, 0), 148, 227 * 1024)),
    "MI300X": (GPUTarget("hip", "gfx942", 64), Gpu("MI300X", True, (0, 0), 304, 64 * 1024)),
}


class Driver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = self.get_current_stream = lambda *_: 0


def every_tile(tiles, multiply, shape, dtype, device):
    for tile in tiles:
        multiply(tile, torch.ones(shape[1], dtype=dtype), torch.ones(shape, dtype=dtype))
    return list(tiles)


def launch_everything(gpu):
    from milepost.kernels import Heads, Segments
    from milepost.kernels.formats import FORMATS
    from milepost.kernels.gpu import KERNELS
    from milepost.kernels.quantised import Recipe, quantised_linear

    def leaf(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)

    x, counts, heads = leaf(64, 512), torch.tensor([60, 4]), Heads(2, 4, 128, torch.bfloat16)
    KERNELS.product(x, leaf(512, 512))
    KERNELS.fp32_product(x, leaf(128, 512))
    KERNELS.grouped_product(x, leaf(2, 512, 512), counts)
    results = [KERNELS.add_norm(x, x, leaf(512), 1e-6)[0], KERNELS.swiglu(x)]
    results.append(KERNELS.head_norm(leaf(64, 8, 64), leaf(64), 1e-6))
    results += KERNELS.rotate(leaf(64, 12, 128), torch.zeros(64, 128), 8, leaf(256), 1e-6, None)
    for name, kind in FORMATS.items():
        is_the_librarys = gpu.has_block_scaled_products and name in ("mxfp8", "nvfp4")
        for runs in [counts] if is_the_librarys else [None, counts]:
            for rounds_gradients in {False, name == "fp8"}:
                recipe, weights = (
                    Recipe(kind, (512,), rounds_gradients),
                    leaf(1 if runs is None else 2, 512, 512),
                )
                results.append(quantised_linear(x, weights, runs, recipe, KERNELS))
    rows, zero = np.arange(64, dtype=np.int32), np.int32([0])
    tree = Segments(zero + 64, zero, zero, rows, 1, zero + 64)
    for segments in (Segments(rows * 0 + 1, rows, rows * 0, rows[:4], 16), tree):
        attended = KERNELS.plan_attention(segments, heads, x.device)(leaf(64, 8, 128), leaf(64, 4, 128), None)
    sum(result.sum() for result in [*results, attended]).backward()
    ones, tokens = torch.ones(64), torch.zeros(64, dtype=torch.long)
    KERNELS.normalize(x, ones)
    KERNELS.draw(x, ones, ones, ones.double())
    KERNELS.logit_gradient(x.detach(), ones, ones, ones, tokens, ones, ones)


def main(name):
    target, gpu = GPUS[name]
    launch, shared_bytes = JITFunction.run, {}

    def compile_alone(kernel, *arguments, warmup, **options):
        compiled = launch(kernel, *arguments, warmup=True, **options)
        key = f"{kernel.__module__}.{kernel.__name__}"
        shared_bytes[key] = max(shared_bytes.get(key, 0), compiled.metadata.shared)

    triton.runtime.driver.set_active(Driver(target))
    JITFunction.run, accelerators.gpu_of = compile_alone, lambda device: gpu
    from milepost.kernels import products

    products.agreeing_tiles = every_tile
    launch_everything(gpu)
    too_large = {key: size for key, size in shared_bytes.items() if size > gpu.shared_memory_bytes}
    print(f"{len(shared_bytes)} kernels compile")
    sys.exit(f"These need more shared memory than there is: {too_large}" if too_large else 0)


if __name__ == "__main__":
    main(sys.argv[1])
