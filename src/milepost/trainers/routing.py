"""Rollout routing replay (R3), and what it shows of the routers."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from milepost.hardware import upload
from milepost.models import Mixture
from milepost.trace import Routes


class RoutingCounts(NamedTuple):
    """Over the rows that passed through the model."""

    loads: Tensor
    """`[mixture layers, experts]`: the rows that each expert took."""
    replayed: Tensor
    """Rows times layers whose experts came from the engine."""
    overruled: Tensor
    """Of those, the ones for which the trainer's router preferred another set."""


def total_of(counts: Iterable[RoutingCounts | None]) -> RoutingCounts | None:
    present = [each for each in counts if each]
    return RoutingCounts(*(torch.stack(c).sum(0) for c in zip(*present, strict=True))) if present else None


class Routing:
    """A model's `Route` for one pass. Without `replayed` routes, the routers have their way."""

    def __init__(self, mixture: Mixture, replayed: Routes | None, device: torch.device) -> None:
        self._mixture = mixture
        self._replayed = None if replayed is None else upload(replayed, device)
        self._preferred: dict[int, Tensor] = {}

    def __call__(self, layer: int, preferred: Tensor) -> Tensor:
        self._preferred[layer] = preferred.short()
        return preferred if self._replayed is None else self._replayed[:, layer].long()

    def counts(self, rows: int) -> RoutingCounts | None:
        """Of the first so many rows, after the forward pass. A pipeline stage has only some of the layers."""
        if not self._preferred:
            return None
        layers = slice(min(self._preferred), max(self._preferred) + 1)
        preferred = torch.stack(list(self._preferred.values()))[:, :rows]
        used = preferred if self._replayed is None else self._replayed[:rows, layers].transpose(0, 1).short()
        experts = used.flatten(1).long()
        loads = experts.new_zeros(len(self._mixture.layers), self._mixture.experts)
        loads[layers].scatter_add_(1, experts, torch.ones_like(experts))
        overruled = (preferred.sort().values != used.sort().values).any(-1).sum()
        replayed = torch.full_like(overruled, 0 if self._replayed is None else len(used) * rows)
        return RoutingCounts(loads, replayed, overruled)
