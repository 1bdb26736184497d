"""Several adapters on one decoder. A pass holds rows of them all, and costs about what one adapter's does."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from milepost.models import Decoder
from milepost.models.lora.layers import LowRank, Multiply, with_update


class AdapterBank:
    """Rows come sorted by adapter, so adapters take them as experts do, with the bits that each has alone."""

    def __init__(self, model: Decoder, count: int) -> None:
        """Takes the place of the model's own adapter, which all of them start as."""
        self._kernels, self._mixture, self.count = model.kernels, model.architecture.mixture, count
        copies = [model.copy() for _ in range(count)]
        self._weights = [copy.published_weights() for copy in copies]
        self._low_ranks = [copy.low_ranks() for copy in copies]
        stacked: list[Tensor] = []
        for low_rank in model.low_ranks():
            site = low_rank.site
            stack = _Stack(low_rank, count, self._multiply_routed if site.experts else self._multiply)
            setattr(site.owner, site.attribute, stack)
            stacked += stack.factors
        self._places = [[factor.select(-3, adapter) for factor in stacked] for adapter in range(count)]

    def weights(self, adapter: int) -> dict[str, Tensor]:
        """To write to. They take effect with `refresh`."""
        return self._weights[adapter]

    @torch.no_grad()
    def refresh(self, adapter: int) -> None:
        factors = [factor for low_rank in self._low_ranks[adapter] for factor in low_rank.factors()]
        torch._foreach_copy_(self._places[adapter], factors)

    def begin_pass(self, adapters: Tensor) -> None:
        """Takes each row's adapter."""
        self._adapters, self._counts = adapters, _count(adapters, self.count)

    def route(self, experts: Tensor) -> None:
        """Takes a layer's `[rows, chosen]` experts. Each gets its rows in their order, and so by adapter."""
        assert self._mixture
        pairs = experts * self.count + self._adapters[:, None]
        self._routed_counts = _count(pairs.flatten(), self._mixture.experts * self.count)

    def _multiply(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._kernels.grouped_product(x, weights, self._counts)

    def _multiply_routed(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._kernels.grouped_product(x, weights.flatten(0, 1), self._routed_counts)


class _Stack(nn.Module):
    """One `LowRank` of every adapter. The adapters' axis comes after any of experts."""

    def __init__(self, low_rank: LowRank, count: int, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.factors = [torch.stack([factor.detach()] * count, dim=-3) for factor in low_rank.factors()]
        self._scale, self._multiply = low_rank.scale, multiply

    def forward(self, x: Tensor, result: Tensor, _: Multiply) -> Tensor:
        down, up = self.factors
        return with_update(result, x, down, up, self._scale, self._multiply)


def _count(numbers: Tensor, size: int) -> Tensor:
    """Unlike `bincount`, it does not wait for the device."""
    return numbers.new_zeros(size).scatter_add_(0, numbers, torch.ones_like(numbers))
