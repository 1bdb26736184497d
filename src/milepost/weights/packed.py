"""A trainer's weights as quantised engines hold them. Every transport carries these as it does any others."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from milepost.models.quantisation.plan import Quantisation, Stack
from milepost.weights.shards import RankWeights, Shard, Spec

_GATHERED_PARAMETERS = 2**27
"""At a time. A mixture of experts has too many matrices for a collective each."""


class PackedWeights:
    """A `RankWeights` of a trainer on one device. Each is packed when it is asked for, and none is kept."""

    def __init__(self, weights: RankWeights, plan: Quantisation) -> None:
        self._weights, self._plan, self.device = weights, plan, weights.device
        self._unit_of: dict[str, Stack] = {}
        self.specs = [spec for spec in weights.specs if spec.name not in plan.unit_of]
        for unit in plan.units:
            for (name, shape, dtype), _, _ in unit.fields(plan.format):
                self._unit_of[name] = unit
                self.specs.append(Spec(name=name, dtype=str(dtype), shape=shape))

    def shards(self) -> Iterator[Shard]:
        yield from (shard for shard in self._weights.shards() if shard.name not in self._plan.unit_of)
        yield from (Shard(name, 0, tensor) for name, tensor in self._own())

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        plain, wanted = [name for name in names if name not in self._unit_of], set(names)
        found = dict(zip(plain, self._weights.gather(plain), strict=True))
        units = dict.fromkeys(self._unit_of[name] for name in names if name not in found)
        found |= {name: tensor for name, tensor in self._pack(self._matrices(units)) if name in wanted}
        return [found[name] for name in names]

    def _own(self) -> Iterable[tuple[str, Tensor]]:
        return self._pack(self._matrices(self._plan.units))

    def _pack(self, matrices: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        return self._plan.pack(matrices, torch.float32, self.device)  # Which holds any dtype's values.

    def _matrices(self, units: Iterable[Stack]) -> Iterator[tuple[str, Tensor]]:
        for run in _runs(units):
            names = [name for unit in run for name in unit.weights]
            yield from zip(names, self._weights.gather(names), strict=True)


class DealtPackedWeights(PackedWeights):
    """Of one among several ranks. Their rows cut through blocks, so each packs whole matrices in its turn."""

    def __init__(self, weights: RankWeights, plan: Quantisation, rank: int, ranks: int) -> None:
        super().__init__(weights, plan)
        self._ours = {name for unit in plan.units[rank::ranks] for name in unit.weights}
        self._packed: list[tuple[str, Tensor]] | None = None

    def refresh(self) -> None:
        """Before `shards`, and on all ranks at once. `shards` itself must not wait for another rank."""
        if self._packed is None:
            matrices = self._matrices(self._plan.units)
            self._packed = list(self._pack(pair for pair in matrices if pair[0] in self._ours))

    def forget(self) -> None:
        """Whenever the weights change."""
        self._packed = None

    def _own(self) -> Iterable[tuple[str, Tensor]]:
        assert self._packed is not None
        return self._packed


def _runs(units: Iterable[Stack]) -> Iterator[list[Stack]]:
    run, parameters = list[Stack](), 0
    for unit in units:
        if run and parameters + unit.parameters > _GATHERED_PARAMETERS:
            yield run
            run, parameters = [], 0
        run.append(unit)
        parameters += unit.parameters
    if run:
        yield run
