"""A version's weights as one trainer rank holds them, under Hugging Face's names."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple, Protocol, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, Strict, field_validator
from torch import Tensor

from milepost.models import NamedWeights

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_Size = Annotated[int, Field(ge=0, lt=2**63)]
"""PyTorch takes no larger one, even in a tensor without elements."""


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class Spec(Message):
    """A tensor without its values."""

    name: str
    dtype: str
    shape: Annotated[tuple[_Size, ...], Strict(False)]

    @classmethod
    def of(cls, name: str, tensor: Tensor, **more: object) -> Self:
        return cls(name=name, dtype=str(tensor.dtype), shape=tuple(tensor.shape), **more)

    @field_validator("dtype")
    @classmethod
    def _check_dtype(cls, dtype: str) -> str:
        if dtype not in _DTYPES:
            raise ValueError(f"{dtype} is not a dtype")
        return dtype

    @property
    def torch_dtype(self) -> torch.dtype:
        return _DTYPES[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize


class Shard(NamedTuple):
    """Consecutive rows of a weight, or all of it."""

    name: str
    first_row: int
    tensor: Tensor


class Piece(Spec):
    """A shard without its values. `shape` is the shard's own."""

    first_row: NonNegativeInt = 0
    checksum: int
    """Of the sender's own tensor, not of any copy."""


class GatheredWeights(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def specs(self) -> Sequence[Spec]:
        """Of the whole weights, in the same order on every rank."""

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        """Whole weights. Every rank must make the same calls in the same order, whatever else has failed."""


class RankWeights(GatheredWeights, Protocol):
    """The shards of one replica's ranks are every row of every weight, once."""

    def shards(self) -> Iterator[Shard]:
        """At most one of each weight, in the order of `specs`. Each may be a copy that is made on demand."""


class WholeWeights:
    """Those of a trainer on one device."""

    def __init__(self, weights: NamedWeights) -> None:
        self._weights: dict[str, Tensor] = {}
        for name, tensor in weights:
            if name in self._weights:
                raise ValueError(f"the weight {name} is repeated")
            self._weights[name] = tensor
        self.specs = [Spec.of(name, tensor) for name, tensor in self._weights.items()]
        self.device = next((tensor.device for tensor in self._weights.values()), torch.device("cpu"))

    def shards(self) -> Iterator[Shard]:
        return (Shard(name, 0, tensor) for name, tensor in self._weights.items())

    def gather(self, names: Sequence[str]) -> list[Tensor]:
        return [self._weights[name] for name in names]
