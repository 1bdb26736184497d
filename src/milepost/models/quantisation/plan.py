"""Which of a model's matrices are quantised, and the tensors that then stand for them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from milepost.kernels import select_kernels
from milepost.kernels.formats import VALUES_AT_A_TIME, Field, Format

_TEMPORARY_BYTES = 20
"""For each value that is being quantised. It was measured for NVFP4, which takes the most."""


class Stack(NamedTuple):
    """Matrices that take one input, and so lie one under another in a tensor."""

    copies: tuple[tuple[str, ...], ...]
    """Their modules under Hugging Face's names, for each expert or else once."""
    heights: tuple[int, ...]
    inputs: int

    @property
    def modules(self) -> list[str]:
        return [module for copy in self.copies for module in copy]

    @property
    def weights(self) -> list[str]:
        return [f"{module}.weight" for module in self.modules]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.copies), sum(self.heights), self.inputs

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)

    def fields(self, kind: Format) -> Iterator[tuple[Field, int, int]]:
        """Each under its full name, with the number of the packed tensor that holds it, and its first row."""
        starts = [0] * len(kind.fields(1, self.inputs))
        for module, rows in zip(self.modules, self.heights * len(self.copies), strict=True):
            for number, field in enumerate(kind.fields(rows, self.inputs)):
                yield field._replace(name=f"{module}.{field.name}"), number, starts[number]
                starts[number] += field.shape[0]


@dataclass(frozen=True)
class Quantisation:
    format: Format
    stacks: frozenset[Stack]
    in_training: bool
    """Whether the trainer computes with the quantised values too, or only the engines do."""
    rounds_gradients: bool = False

    @cached_property
    def units(self) -> list[Stack]:
        """Single copies, which are the least that can be quantised by itself."""
        return [stack._replace(copies=(copy,)) for stack in sorted(self.stacks) for copy in stack.copies]

    @cached_property
    def unit_of(self) -> dict[str, Stack]:
        """By the name of an unquantised weight."""
        return {name: unit for unit in self.units for name in unit.weights}

    @cached_property
    def parameters(self) -> int:
        return sum(stack.parameters for stack in self.stacks)

    @cached_property
    def nbytes(self) -> int:
        fields = (field for stack in self.stacks for field, _, _ in stack.fields(self.format))
        return sum(math.prod(field.shape) * field.dtype.itemsize for field in fields)

    def working_bytes(self, dtype: torch.dtype) -> int:
        """What one product takes while it runs: its unpacked matrices, and the quantiser's temporaries."""
        at_a_time = max(VALUES_AT_A_TIME, *(unit.parameters for unit in self.units))
        return max(stack.parameters for stack in self.stacks) * dtype.itemsize + _TEMPORARY_BYTES * at_a_time

    def pack(
        self, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        """Other weights pass as they are. Matrices are first cast to `dtype`, as the trainer's were."""
        waiting: dict[str, Tensor] = {}
        for name, weight in weights:
            if not (unit := self.unit_of.get(name)):
                yield name, weight
                continue
            shape = [unit.heights[unit.weights.index(name)], unit.inputs]
            if list(weight.shape) != shape:
                raise ValueError(f"the weight {name} is {list(weight.shape)}, not {shape}")
            waiting[name] = weight
            if all(name in waiting for name in unit.weights):
                values = torch.cat([waiting.pop(name).to(device, dtype) for name in unit.weights])
                packed = select_kernels(device).pack(self.format, values[None], unit.heights).fields
                for field, number, start in unit.fields(self.format):
                    yield field.name, packed[number][0, start : start + field.shape[0]]
        if waiting:
            missing = set(self.unit_of[next(iter(waiting))].weights) - waiting.keys()
            raise ValueError(f"the weight {min(missing)} is missing")
