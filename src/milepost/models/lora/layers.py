"""An adapter's part of a product. It is added to the result, so the base weights are never written."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

DOWN, UP = ".lora_A.weight", ".lora_B.weight"
EXPERTS = "experts"
Multiply = Callable[[Tensor, Tensor], Tensor]
"""(x, weight) to `x @ weight.T`."""


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    targets: tuple[str, ...] | None = None
    seed: int = 0

    def covers(self, module: str) -> bool:
        return self.targets is None or any(is_named(module, target) for target in self.targets)


class Site(NamedTuple):
    """A product that can take an adapter."""

    owner: nn.Module
    attribute: str
    """Where the owner looks for its `LowRank`."""
    base: Tensor
    inputs: int
    outputs: Mapping[str, int]
    """The matrices that `base` stacks, by their modules' names in transformers, with their rows."""
    experts: int = 0
    is_transposed: bool = False

    def module_of(self, matrix: str) -> str:
        """All of a layer's experts are one module, and take an adapter together."""
        return matrix.rpartition(".")[0] if self.experts else matrix


def is_named(module: str, target: str) -> bool:
    return f".{module}".endswith(f".{target}")


class LowRank(nn.Module):
    """Those of a site's matrices that the adapter covers, each with factors of its own, in two products."""

    def __init__(
        self, site: Site, adapter: Adapter, dtype: torch.dtype, storage: torch.device, device: torch.device
    ) -> None:
        super().__init__()
        self.site, self.is_on, self._rank, self.scale = site, True, adapter.rank, adapter.alpha / adapter.rank
        edges = zip(site.outputs, pairwise(accumulate(site.outputs.values(), initial=0)), strict=True)
        self._rows = {name: rows for name, rows in edges if adapter.covers(site.module_of(name))}
        stack, rows, rank = [site.experts] * bool(site.experts), sum(site.outputs.values()), adapter.rank
        self.down, self.up = (
            nn.Parameter(torch.zeros(*stack, *shape, dtype=dtype, device=storage))
            for shape in ((len(self._rows) * rank, site.inputs), (rows, rank))
        )
        # Not a buffer, which would be state. A matrix that is not covered gets no gradient, and stays zero.
        self._owners = torch.zeros(rows, len(self._rows), 1, dtype=dtype, device=device)
        for number, (start, end) in enumerate(self._rows.values()):
            self._owners[start:end, number] = 1

    def forward(self, x: Tensor, result: Tensor, multiply: Multiply) -> Tensor:
        return with_update(result, x, *self.factors(), self.scale, multiply) if self.is_on else result

    def wrap_owner(self) -> None:
        """For an owner that knows nothing of adapters, such as an `nn.Linear`."""
        self.site.owner.forward = partial(self._after, self.site.owner.forward)

    def _after(self, base: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        result: Tensor = self(x, base(x), nn.functional.linear)
        return result

    def factors(self) -> tuple[Tensor, Tensor]:
        """The second is block-diagonal, so that each matrix meets its own part of the first."""
        is_stacked = len(self.site.outputs) > 1
        return self.down, (self.up[:, None] * self._owners).flatten(1) if is_stacked else self.up

    def update(self) -> Tensor:
        """What it stands for, in the shape of the base."""
        down, up = self.factors()
        update = up @ down * self.scale
        return (update.mT if self.site.is_transposed else update).reshape(self.site.base.shape)

    def named_parts(self) -> Iterator[tuple[str, Tensor, int, int]]:
        """Each factor's name, and the tensor and the range of its rows that hold it."""
        rank, experts = self._rank, self.site.experts
        for number, (name, rows) in enumerate(self._rows.items()):
            yield name + DOWN, self.down, *((0, experts) if experts else (number * rank, (number + 1) * rank))
            yield name + UP, self.up, *((0, experts) if experts else rows)


def with_update(
    result: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float, multiply: Multiply
) -> Tensor:
    # Not `add`'s own factor, which a CPU fuses for some elements of a call and not for others.
    return result + multiply(multiply(x, down) * scale, up)


def starting_down(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Distributed as PEFT's. Its values depend on its name, and so not on which rank holds it."""
    digest = hashlib.blake2b(f"{seed} {name}".encode(), digest_size=4).digest()
    generator, bound = torch.Generator().manual_seed(int.from_bytes(digest)), shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
