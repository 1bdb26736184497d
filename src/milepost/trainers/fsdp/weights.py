"""Sharded tensors under Hugging Face's names."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from milepost.models import NamedWeights
from milepost.models.network import Rows, pair_weights
from milepost.trainers.columns import Column, Resident
from milepost.weights.shards import Shard, Spec


class Holding(NamedTuple):
    """One of the model's tensors."""

    own: Tensor
    rows: Sequence[range]
    """Those that each rank holds. Ranks hold either rows of their own, or all the whole tensor."""

    @property
    def is_replicated(self) -> bool:
        return len(self.rows) > 1 and self.rows[0] == self.rows[1]

    def merging(self, axes: int) -> "Holding":
        """With so many first axes as one."""
        each = math.prod(self.own.shape[1:axes])
        return Holding(
            self.own.flatten(0, axes - 1), [range(r.start * each, r.stop * each) for r in self.rows]
        )


class ShardedWeights:
    """A `RankWeights`."""

    def __init__(
        self,
        specs: Sequence[Spec],
        places: Mapping[str, Rows],
        holdings: Mapping[int, Holding],
        group: dist.ProcessGroup,
        device: torch.device,
        column: Column | None = None,
    ) -> None:
        """With `column`, the holdings are its tensors, and their values are reached through it."""
        self.specs, self.device, self._column = specs, device, column or Resident()
        self._places, self._holdings, self._group = places, holdings, group
        self._dtypes = {places[spec.name].tensor: spec.torch_dtype for spec in specs}

    def shards(self) -> Iterator[Shard]:
        for view in self._views():
            number = self._places[view.name].tensor
            if self._group.rank() == 0 or not self._holdings[number].is_replicated:
                yield view._replace(tensor=self._read(view.tensor).to(self._dtypes[number]))

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        """Neighbouring weights travel together."""
        places, gathered = [self._places[name] for name in names], dict[Rows, Tensor]()
        runs: list[list[Rows]] = []
        for rows in sorted(set(places)):
            if runs and (runs[-1][-1].tensor, runs[-1][-1].end) == (rows.tensor, rows.start):
                runs[-1].append(rows)
            else:
                runs.append([rows])
        for run in runs:
            whole = self._gather(run[0].tensor, range(run[0].start, run[-1].end))
            gathered |= zip(run, whole.split([rows.end - rows.start for rows in run]), strict=True)
        return [gathered[rows] for rows in places]

    def load(self, weights: NamedWeights) -> None:
        """Reads this rank's rows alone. Raises ValueError unless there is every weight, and no other."""
        shapes = {spec.name: torch.empty(spec.shape, device="meta") for spec in self.specs}
        ours = {id(shapes[shard.name]): shard for shard in self._views()}
        for whole, shape in pair_weights(weights, shapes):
            if shard := ours.get(id(shape)):
                self._column.write(shard.tensor, whole[shard.first_row : shard.first_row + len(shard.tensor)])

    def _read(self, part: Tensor) -> Tensor:
        return self._column.read(part).to(self.device)

    def _views(self) -> Iterator[Shard]:
        for name, (number, start, end, _) in self._places.items():
            own, rows = self._holdings[number]
            held = rows[self._group.rank()]
            if common := _common(held, range(start, end)):
                yield Shard(name, common.start - start, _part(own, held, common))

    def _gather(self, number: int, wanted: range) -> Tensor:
        """A tensor of experts holds hundreds of weights, each on a few ranks, which then send it alone."""
        holding, group, dtype = self._holdings[number], self._group, self._dtypes[number]
        own, rank = holding.own, group.rank()
        if holding.is_replicated:
            return self._read(own[wanted.start : wanted.stop]).to(dtype)
        parts = [_common(held, wanted) for held in holding.rows]
        ours = self._read(_part(own, holding.rows[rank], parts[rank]) if parts[rank] else own[:0])
        holders = sorted((n for n, part in enumerate(parts) if part), key=lambda n: parts[n].start)
        if 2 * len(holders) > len(parts):
            padded = ours.new_empty(max(map(len, parts)), *own.shape[1:], dtype=dtype)
            padded[: len(ours)] = ours
            every = padded.new_empty(len(parts) * len(padded), *own.shape[1:])
            dist.all_gather_into_tensor(every, padded, group)
            return torch.cat([every[n * len(padded) :][: len(parts[n])] for n in holders])
        whole = ours.new_empty(len(wanted), *own.shape[1:], dtype=dtype)
        for holder in holders:
            rows = _part(whole, wanted, parts[holder])
            dist.broadcast(rows.copy_(ours) if holder == rank else rows, group=group, group_src=holder)
        return whole


def _common(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _part(tensor: Tensor, held: range, wanted: range) -> Tensor:
    return tensor[wanted.start - held.start : wanted.stop - held.start]
