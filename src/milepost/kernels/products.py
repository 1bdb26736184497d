"""Matrix products: the fastest one, the gradient of any, and the probe that tells which ones agree."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from milepost.hardware import has_bf16

Tile = TypeVar("Tile")
_DISTINCT_PROBE_ROWS = 509


def fast_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in whatever order the library likes best for this shape."""
    dtype = working_dtype(x)
    return (x.to(dtype) @ weight.to(dtype).T).to(x.dtype)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to an fp32 sum, where it can without rounding the product or storing it."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total += fast_product(left, right.T)


def working_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if has_bf16(x.device.type) else torch.float32


def linear(x: Tensor, weight: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`product(x, weight)`, with gradients."""
    if not torch.is_grad_enabled():
        return product(x, weight)
    result: Tensor = _Linear.apply(x, weight, product)
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        x_grad = fast_product(grad, weight.T) if ctx.needs_input_grad[0] else None
        return x_grad, None if x is None else fast_product(grad.T, x.T), None


def agreeing_tiles(
    tiles: Sequence[Tile],
    multiply: Callable[[Tile, Tensor, Tensor], Tensor],
    shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> list[Tile]:
    """The largest set of tiles that give one row the same bits, wherever in the tile it sits.

    `multiply(tile, row, weight)` fills a tile with copies of the row. The probe's terms cancel in pairs,
    so its result is nothing but rounding error, and a change in the order of summation shows even in bf16.
    """
    outputs, inputs = shape
    generator = torch.Generator().manual_seed(0)
    magnitudes = torch.randn(inputs // 2, generator=generator).mul(2).exp()
    terms = torch.randn(_DISTINCT_PROBE_ROWS, inputs // 2, generator=generator)
    order = torch.randperm(inputs, generator=generator)
    row = torch.cat([magnitudes, magnitudes, torch.zeros(inputs % 2)])[order].to(device, dtype)
    weight = torch.cat([terms, -terms, torch.ones(len(terms), inputs % 2)], dim=1)[:, order].to(device, dtype)
    weight = weight[torch.arange(outputs, device=device) % _DISTINCT_PROBE_ROWS]

    families: dict[bytes, list[Tile]] = {}
    for tile in tiles:
        result = multiply(tile, row, weight)
        if (result == result[0]).all():
            families.setdefault(result[0].float().cpu().numpy().tobytes(), []).append(tile)
    return max(families.values(), key=len, default=[])
