"""What engines and trainers know of any language model."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from milepost.kernels import Kernels
from milepost.models.architecture import Architecture
from milepost.models.lora.layers import Adapter
from milepost.models.network import Network

Route = Callable[[int, Tensor], Tensor]
"""(number among the mixture layers, the `[rows, chosen]` experts that its router prefers) to those to use.

The engine's records them, and the trainer's replays them. Recomputation calls it again.
"""


def as_preferred(layer: int, experts: Tensor) -> Tensor:
    return experts


class Model(Network):
    architecture: Architecture

    def __init__(
        self, kernels: Kernels, dtype: torch.dtype, device: torch.device, frozen_as: torch.dtype | None
    ) -> None:
        """`frozen_as` is the dtype of all but an adapter. Without one, it freezes the routed experts."""
        super().__init__(dtype, device)
        self.kernels, self.frozen_as = kernels, frozen_as
        self.value_head: nn.Parameter | None = None

    @property
    def adapter(self) -> Adapter | None:
        return self.architecture.adapter

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """`[rows, hidden]` to `[rows, vocabulary]`."""

    def load_towers(self) -> None:
        """Takes the memory that its first image would, for whoever is about to measure what is free."""

    def for_engine(self) -> Self:
        """A copy for an engine in this process, packed if it is to be."""
        return self.copy()

    def _add_parts(self, storage: torch.device) -> None:
        self._add_adapter(storage)
        if self.architecture.is_critic:
            values = torch.zeros(1, self.architecture.hidden_size, dtype=self.dtype, device=storage)
            self.value_head = nn.Parameter(values)

    def _further_weights(self) -> dict[str, Tensor]:
        return {} if self.value_head is None else {"value_head.weight": self.value_head}
