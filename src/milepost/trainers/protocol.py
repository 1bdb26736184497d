"""What the rest of a run knows of a trainer. It applies a loss, and knows no algorithm.

Every per-token tensor here is on the CPU and has one entry per sampled token of the given traces: trace
by trace, in the order of `Trace.sampled_spans`.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from milepost.models import NOTHING_MORE, TokenScores, Wanted
from milepost.trace import Trace
from milepost.trainers.memory import Budget
from milepost.trainers.routing import RoutingCounts, total_of
from milepost.trainers.snapshots import Position, SavedState
from milepost.weights import Source

Loss = Callable[[TokenScores, Mapping[str, Tensor]], dict[str, Tensor]]
"""From some tokens' scores and inputs to sums over those tokens. The sum named "loss" is minimised.

To reach ranks in other processes, it must be a `remote` function, or a `partial` of one.
"""


class Backward(NamedTuple):
    scores: TokenScores
    """From the very forward pass that the gradient went through."""
    sums: dict[str, float]
    rows: int
    """The tokens that passed through the model."""
    routing: RoutingCounts | None = None

    @classmethod
    def joined(cls, parts: Sequence["Backward"]) -> "Backward":
        """As if their traces had been given in one call."""
        return cls(
            TokenScores.joined([part.scores for part in parts]),
            {
                name: sum(part.sums.get(name, 0.0) for part in parts)
                for name in dict.fromkeys(name for part in parts for name in part.sums)
            },
            sum(part.rows for part in parts),
            total_of(part.routing for part in parts),
        )


class Update(NamedTuple):
    grad_norm: float
    """Before clipping."""
    lr: float
    applied: bool
    """False when the gradient was not finite. Weights and optimizer are then as they were."""


class Snapshot(Protocol):
    """Tensors that are ready to be written as a Hugging Face model's weights, once."""

    @property
    def nbytes(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def write(self, folder: Path) -> dict[Path, str]:
        """Returns each file's SHA-256, or raises OSError."""


class Trainable(Protocol):
    """A network's weights and optimizer, whatever its passes compute."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def source(self) -> Source:
        """The weights that the model computes with."""

    def step(self, denominator: float) -> Update:
        """Divides the summed gradient, once, and applies it. One that is not finite is only cleared."""

    def release_memory(self) -> None:
        """Gives up what its passes took, for an engine on the same GPU."""

    @property
    def lent_bytes(self) -> int:
        """What each rank gives up in `sleep`, besides that."""

    def sleep(self) -> None:
        """Between two steps. Until `wake`, nothing may use it, nor its source unless it keeps its weights."""

    def wake(self) -> None: ...

    def position(self) -> Position: ...

    def can_copy_state(self) -> bool:
        """Whether host memory has room for a copy of the masters and moments. Never if they lie on disk."""

    def snapshot(self, *, whole_state: bool, copy: bool) -> Snapshot:
        """Of the master weights and moments, or else of the weights that the model computes with.

        A copy can be written while training goes on. Otherwise `step` must wait until it has been written.
        """

    def restore(self, saved: SavedState) -> None:
        """The reference stays the model that this trainer started from."""


class Trainer(Trainable, Protocol):
    """Of a language model."""

    @property
    def description(self) -> str | None:
        """What a user should know of how it computes."""

    @property
    def budget(self) -> Budget:
        """Of each rank. It is measured at first use, when engines on the same devices have taken theirs."""

    def forward(
        self, traces: Sequence[Trace], *, reference: bool = False, wanted: Wanted = NOTHING_MORE
    ) -> TokenScores:
        """Under the current weights, or under those that the run started from.

        The reference chooses its own experts, since it stands for the starting model's distribution.
        """

    def forward_backward(
        self, traces: Sequence[Trace], loss: Loss, inputs: Mapping[str, Tensor], *, has_gradient: bool = True
    ) -> Backward:
        """Adds the gradient of the summed loss to those since the last `step`. An input `ids` is scored.

        A caller who knows that the gradient is zero can say so, and gets the same for a forward pass alone.
        """
