"""Products with quantised matrices. The trainer's packs its weights and then makes the engine's very call."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from milepost.kernels.formats import FP8, Format, PackedMatrices
from milepost.kernels.products import fast_product
from milepost.kernels.protocol import Kernels


class Recipe(NamedTuple):
    format: Format
    heights: tuple[int, ...]
    rounds_gradients: bool
    """Whether the backward pass multiplies in the format too."""


def packed_product(x: Tensor, matrices: PackedMatrices, counts: Tensor | None, kernels: Kernels) -> Tensor:
    """With `counts`, each copy takes so many rows. Without, the copies lie one under another."""
    if (result := kernels.direct_product(x, matrices, counts)) is not None:
        return result
    x, weights = rounded_tokens(x, matrices.format, kernels), kernels.unpack(matrices, x.dtype)
    if counts is None:
        return kernels.product(x, weights.flatten(0, 1))
    return kernels.grouped_product(x, weights, counts)


def rounded_tokens(x: Tensor, kind: Format, kernels: Kernels) -> Tensor:
    return kernels.unpack(kernels.pack(kind, x[:, None], (1,)), x.dtype)[:, 0] if kind.rounds_tokens else x


def quantised_linear(
    x: Tensor, weights: Tensor, counts: Tensor | None, recipe: Recipe, kernels: Kernels
) -> Tensor:
    """Of `[copies, rows, columns]` weights. Gradients pass the rounding as if it were not there."""
    result: Tensor = _QuantisedLinear.apply(x, weights, counts, recipe, kernels)
    return result


class _QuantisedLinear(torch.autograd.Function):
    """The backward pass rounds again, so that no second copy of a model's weights is held in between."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, counts: Tensor | None, recipe: Recipe, kernels: Kernels
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights, counts)
        ctx.recipe, ctx.kernels = recipe, kernels
        return packed_product(x, kernels.pack(recipe.format, weights, recipe.heights), counts, kernels)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, counts), recipe, kernels = ctx.saved_tensors, ctx.recipe, ctx.kernels
        x_grad = _input_gradient(grad, weights, counts, recipe, kernels)
        return x_grad, None if x is None else _weight_gradients(grad, x, counts, recipe, kernels), *[None] * 3


def _input_gradient(
    grad: Tensor, weights: Tensor, counts: Tensor | None, recipe: Recipe, kernels: Kernels
) -> Tensor:
    # Square blocks have the same codes either way round, unless a matrix starts within one.
    if recipe.rounds_gradients and not any(rows % FP8.BLOCK for rows in recipe.heights[:-1]):
        turned = kernels.pack(recipe.format, weights.mT, (weights.shape[2],))
        return packed_product(grad, turned, counts, kernels)
    rounded = kernels.unpack(kernels.pack(recipe.format, weights, recipe.heights), weights.dtype)
    if counts is None:
        return fast_product(grad, rounded[0].T)
    return kernels.grouped_input_gradient(grad, rounded, counts)


def _weight_gradients(
    grad: Tensor, x: Tensor, counts: Tensor | None, recipe: Recipe, kernels: Kernels
) -> Tensor:
    if counts is not None:  # A block of tokens could span two experts, so theirs are never in the format.
        return kernels.grouped_weight_gradients(grad, rounded_tokens(x, recipe.format, kernels), counts)
    if recipe.rounds_gradients:
        inexact = replace(kernels, product=fast_product)  # An exact one is tried anew for each depth.
        return packed_product(grad.T, kernels.pack(recipe.format, x.T[:, None], (1,)), None, inexact)[None]
    return fast_product(grad.T, rounded_tokens(x, recipe.format, kernels).T)[None]
