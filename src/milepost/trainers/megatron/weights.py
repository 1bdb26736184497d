"""Weights whose boxes lie on many ranks, under Hugging Face's names."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from milepost.models import NamedWeights
from milepost.models.network import pair_weights
from milepost.trainers.columns import Column, Resident
from milepost.trainers.megatron.parts import Box
from milepost.weights.shards import Shard, Spec


class Holding(NamedTuple):
    box: Box
    tensor: Tensor
    column: Column = Resident()
    """Through which the tensor's values are reached."""


def fill(holdings: Iterable[Holding], weights: NamedWeights, specs: Iterable[Spec]) -> None:
    """Reads those boxes alone. Raises ValueError unless there is a weight for each spec, and no other."""
    shapes = {spec.name: torch.empty(spec.shape, device="meta") for spec in specs}
    wanted: dict[int, list[Holding]] = defaultdict(list)
    for holding in holdings:
        wanted[id(shapes[holding.box.name])].append(holding)
    for whole, shape in pair_weights(weights, shapes):
        for box, tensor, column in wanted[id(shape)]:
            column.write(tensor, box.of(whole).reshape(tensor.shape))


class ScatteredWeights:
    """A `GatheredWeights`, which all ranks make at once. Each element must be in one rank's holdings."""

    def __init__(self, specs: Sequence[Spec], holdings: Sequence[Holding], device: torch.device) -> None:
        self.specs, self.device = specs, device
        self._specs, self._own = {spec.name: spec for spec in specs}, {own.box: own for own in holdings}
        self._holders: dict[str, list[tuple[int, Box]]] = defaultdict(list)
        held = Counter[str]()
        for rank, box in _everyones(list(self._own), list(self._specs), device):
            self._holders[box.name].append((rank, box))
            held[box.name] += box.size
        for spec in specs:
            assert held[spec.name] == math.prod(spec.shape), f"the ranks do not hold {spec.name} once"

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        """Each rank that holds any of them sends its boxes together."""
        wholes: dict[str, Tensor] = {}
        parcels: dict[tuple[int, torch.dtype], list[Box]] = defaultdict(list)
        for spec in (self._specs[name] for name in dict.fromkeys(names)):
            wholes[spec.name] = torch.empty(spec.shape, dtype=spec.torch_dtype, device=self.device)
            for rank, box in self._holders[spec.name]:
                parcels[rank, spec.torch_dtype].append(box)
        for (rank, dtype), boxes in parcels.items():
            parcel = torch.empty(sum(box.size for box in boxes), dtype=dtype, device=self.device)
            pieces = list(zip(boxes, parcel.split([box.size for box in boxes]), strict=True))
            for box, piece in pieces if rank == dist.get_rank() else ():
                _, tensor, column = self._own[box]
                piece.copy_(column.read(tensor).flatten())
            dist.broadcast(parcel, rank)
            for box, piece in pieces:
                box.of(wholes[box.name]).copy_(piece.view(len(box.rows), -1))
        return [wholes[name] for name in names]


class PublishedWeights(ScatteredWeights):
    """A `RankWeights`. The ranks of a tensor group must hold the same weights in columns, if any."""

    def __init__(
        self,
        specs: Sequence[Spec],
        holdings: Sequence[Holding],
        device: torch.device,
        tensor_group: dist.ProcessGroup,
    ) -> None:
        super().__init__(specs, holdings, device)
        self._group, self._held = tensor_group, {holding.box.name: holding for holding in holdings}
        self._traded: dict[str, Shard] | None = None

    def prepare_shards(self) -> None:
        """Transports carry whole rows, so the ranks that hold a weight's columns trade them for rows."""
        if self._traded is None:
            in_columns = (own for own in self._held.values() if self._is_in_columns(own.box))
            self._traded = {own.box.name: self._trade(own) for own in in_columns}

    def forget(self) -> None:
        """Whenever the weights change, or the memory is needed."""
        self._traded = None

    def shards(self) -> Iterator[Shard]:
        assert self._traded is not None
        for name, spec in self._specs.items():
            if name in self._traded:
                yield self._traded[name]
            elif own := self._held.get(name):
                first_row = own.box.rows.start // math.prod(spec.shape[1:-1])
                yield Shard(name, first_row, own.tensor.view(-1, *spec.shape[1:]))

    def _is_in_columns(self, box: Box) -> bool:
        shape = self._specs[box.name].shape
        return len(shape) > 1 and len(box.columns) < shape[-1]

    def _trade(self, own: Holding) -> Shard:
        ranks, (rows, columns) = self._group.size(), own.tensor.shape
        every = own.tensor.new_empty(ranks * rows, columns)
        dist.all_gather_into_tensor(every, own.tensor, self._group)
        first, end = (rows * rank // ranks for rank in (self._group.rank(), self._group.rank() + 1))
        return Shard(own.box.name, first, torch.cat([part[first:end] for part in every.chunk(ranks)], dim=1))


def _everyones(boxes: Sequence[Box], names: Sequence[str], device: torch.device) -> Iterator[tuple[int, Box]]:
    """With their ranks. They travel as numbers, since PyTorch would pickle anything else."""
    numbers: Mapping[str, int] = {name: number for number, name in enumerate(names)}
    rows = [(numbers[name], r.start, r.stop, c.start, c.stop) for name, r, c in boxes]
    dist.all_reduce(most := torch.tensor(len(rows) + 1, device=device), dist.ReduceOp.MAX)
    own = torch.tensor(rows + [(-1,) * 5] * (int(most) - len(rows)), device=device)
    dist.all_gather_into_tensor(every := own.new_empty(dist.get_world_size() * len(own), 5), own)
    for index, (number, *edges) in enumerate(every.tolist()):
        if number >= 0:
            yield index // len(own), Box(names[number], range(*edges[:2]), range(*edges[2:]))
