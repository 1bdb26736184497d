"""One fp32 value for each trained parameter, such as its master weight, wherever those values lie."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from milepost.models import NamedWeights
from milepost.models.network import pair_weights
from milepost.weights.shards import Shard, WholeWeights


class Column(Protocol):
    @property
    def tensors(self) -> Sequence[Tensor]:
        """In the parameters' shapes. They may hold no values: a contiguous view of one only names a part."""

    def read(self, part: Tensor) -> Tensor:
        """Its values, which may or may not be a copy."""

    def write(self, part: Tensor, values: Tensor) -> None: ...


class Resident(NamedTuple):
    """A `Column` whose tensors are its values."""

    tensors: Sequence[Tensor] = ()

    def read(self, part: Tensor) -> Tensor:
        return part

    def write(self, part: Tensor, values: Tensor) -> None:
        part.copy_(values)


class ColumnWeights(WholeWeights):
    """Named parts of a column, each read only when it is asked for, and any weights that lie beside them."""

    def __init__(self, column: Column, parts: dict[str, Tensor], others: NamedWeights = ()) -> None:
        super().__init__((dict(others) | parts).items())
        self._column, self._parts = column, parts

    def shards(self) -> Iterator[Shard]:
        return (Shard(spec.name, 0, *self.gather([spec.name])) for spec in self.specs)

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        pairs = zip(names, super().gather(names), strict=True)
        return [self._column.read(tensor) if name in self._parts else tensor for name, tensor in pairs]

    def load(self, weights: NamedWeights) -> None:
        """Raises ValueError unless there is every part, and nothing else."""
        for weight, part in pair_weights(weights, self._parts):
            self._column.write(part, weight)
