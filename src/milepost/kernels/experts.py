"""Rows on their way to their experts and back, with gradients. No step here waits for the device."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from milepost.kernels.protocol import Kernels


class Dispatch(NamedTuple):
    """Every row's choices, sorted by expert."""

    choices: Tensor
    """For each place in that order, its index in the flattened choices."""
    places: Tensor
    """`[rows, chosen]`: the inverse."""
    counts: Tensor
    """Of each expert's places."""

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> Self:
        flat = chosen.flatten()
        choices = flat.argsort(stable=True)
        places = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(flat), device=flat.device))
        counts = flat.new_zeros(experts).scatter_add_(0, flat, torch.ones_like(flat))
        return cls(choices, places.view_as(chosen), counts)

    @property
    def rows(self) -> Tensor:
        """The row that each place holds."""
        return self.choices // self.places.shape[1]


def spread(x: Tensor, dispatch: Dispatch, kernels: Kernels) -> Tensor:
    """A copy of each row for each of its experts."""
    result: Tensor = _Spread.apply(x, dispatch, kernels)
    return result


def grouped_linear(x: Tensor, weights: Tensor, counts: Tensor, kernels: Kernels) -> Tensor:
    result: Tensor = _GroupedLinear.apply(x, weights, counts, kernels)
    return result


def collect(results: Tensor, shares: Tensor, dispatch: Dispatch, kernels: Kernels) -> Tensor:
    """Each row's results, weighted by its fp32 `[rows, chosen]` shares."""
    result: Tensor = _Collect.apply(results, shares, dispatch, kernels)
    return result


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dispatch: Dispatch, kernels: Kernels) -> Tensor:
        ctx.places, ctx.kernels = dispatch.places, kernels
        return x.index_select(0, dispatch.rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # Autograd's own would use atomics, and a resumed run would not repeat an unbroken one.
        ones = torch.ones_like(ctx.places, dtype=torch.float32)
        return ctx.kernels.weighted_sums(grad, ctx.places, ones), None, None


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, counts: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights, counts)
        ctx.kernels = kernels
        return kernels.grouped_product(x, weights, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weights, counts = ctx.saved_tensors
        weight_grads = None if x is None else ctx.kernels.grouped_weight_gradients(grad, x, counts)
        return ctx.kernels.grouped_input_gradient(grad, weights, counts), weight_grads, None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensor, shares: Tensor, dispatch: Dispatch, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(results, shares)
        ctx.places, ctx.kernels = dispatch.places, kernels
        return kernels.weighted_sums(results, dispatch.places, shares)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        results, shares = ctx.saved_tensors
        result_grads, share_grads = ctx.kernels.weighted_sum_gradients(grad, results, ctx.places, shares)
        return result_grads, share_grads, None, None
