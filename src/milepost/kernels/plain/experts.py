"""Products of runs of rows with their own experts, and the sums that bring the results together."""

import torch
from torch import Tensor

from milepost.kernels.plain.product import product
from milepost.kernels.products import fast_product


def grouped_product(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    runs = zip(x.split(counts.tolist()), weights, strict=True)
    results = [product(run, weight) for run, weight in runs if len(run)]
    return torch.cat(results) if results else x.new_empty(0, weights.shape[1])


def grouped_input_gradient(grad: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    runs = zip(grad.split(counts.tolist()), weights, strict=True)
    return torch.cat([fast_product(run, weight.T) for run, weight in runs])


def grouped_weight_gradients(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    runs = zip(grad.split(sizes := counts.tolist()), x.split(sizes), strict=True)
    return torch.stack([fast_product(run.T, inputs.T) for run, inputs in runs])


def weighted_sums(terms: Tensor, places: Tensor, shares: Tensor) -> Tensor:
    total = torch.zeros(len(places), terms.shape[1], dtype=torch.float32)
    for place, share in zip(places.T, shares.T, strict=True):
        total += terms.index_select(0, place).float().mul_(share[:, None])
    return total.to(terms.dtype)


def weighted_sum_gradients(
    grad: Tensor, terms: Tensor, places: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    term_grads, share_grads, grad = torch.empty_like(terms), torch.empty_like(shares), grad.float()
    for place, share, share_grad in zip(places.T, shares.T, share_grads.T, strict=True):
        term_grads[place] = (grad * share[:, None]).to(terms.dtype)
        share_grad.copy_(torch.linalg.vecdot(grad, terms.index_select(0, place).float()))
    return term_grads, share_grads
