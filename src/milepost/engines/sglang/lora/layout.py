"""An adapter's matrices as SGLang finds them: by their layer's number and the last part of their name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from milepost.engines.sglang.layout import FUSED, FUSED_INTO
from milepost.models import Architecture, Pretrained
from milepost.models.lora.layers import DOWN, UP, Adapter
from milepost.models.lora.peft import write_adapter
from milepost.models.lora.targets import hollow_model


def layer_of(matrix: str) -> int | None:
    found = re.search(r"layers\.(\d+)\.", matrix)
    return int(found[1]) if found else None


def leaf_of(matrix: str) -> str:
    return matrix.rpartition(".")[2]


def target_of(matrix: str) -> str:
    """SGLang's name for the product that it is part of."""
    return FUSED_INTO.get(leaf_of(matrix), leaf_of(matrix))


@dataclass(frozen=True)
class AdapterLayout:
    adapter: Adapter
    trained: tuple[str, ...]
    """The matrices that it covers."""
    sizes: dict[str, tuple[int, int]]
    """The rows and inputs of every matrix that it could."""

    @classmethod
    def of(cls, model: Pretrained, shape: Architecture) -> Self:
        assert shape.adapter
        matrices = [(name, site) for site in hollow_model(model, shape).sites() for name in site.outputs]
        trained = tuple(name for name, site in matrices if shape.adapter.covers(site.module_of(name)))
        return cls(
            shape.adapter, trained, {name: (site.outputs[name], site.inputs) for name, site in matrices}
        )

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(map(target_of, self.trained)))

    def factor_shapes(self, matrix: str) -> dict[str, tuple[int, int]]:
        (rows, inputs), rank = self.sizes[matrix], self.adapter.rank
        return {matrix + DOWN: (rank, inputs), matrix + UP: (rows, rank)}

    def write(self, factors: Mapping[str, Tensor], folder: Path) -> None:
        """SGLang skips a part of a fused product that lacks the others, so those are written as zeros."""
        zeros = {
            name: torch.zeros(shape, dtype=factor.dtype)
            for given, factor in factors.items()
            if given.endswith(DOWN)
            for partner in self._fused_with(given.removesuffix(DOWN))
            for name, shape in self.factor_shapes(partner).items()
            if name not in factors
        }
        write_adapter({**zeros, **factors}, self.adapter, "", folder)

    def _fused_with(self, matrix: str) -> list[str]:
        parent = matrix.removesuffix(leaf_of(matrix))
        return [parent + leaf for leaf in FUSED.get(target_of(matrix), ()) if parent + leaf in self.sizes]
