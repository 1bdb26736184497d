"""What the rest of a run knows of a trainer. It applies a loss, and knows no algorithm.

Every per-token tensor here is on the CPU and has one entry per sampled token of the given traces: trace
by trace, in the order of `Trace.sampled_spans`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from milepost.models import NamedWeights, TokenScores
from milepost.trace import Trace

Loss = Callable[[TokenScores, Mapping[str, Tensor]], dict[str, Tensor]]
"""From some tokens' scores and inputs to sums over those tokens. The sum named "loss" is minimised."""


class Backward(NamedTuple):
    scores: TokenScores
    """From the very forward pass that the gradient went through."""
    sums: dict[str, float]
    rows: int
    """The tokens that passed through the model."""


class Update(NamedTuple):
    grad_norm: float
    """Before clipping."""
    lr: float
    applied: bool
    """False when the gradient was not finite. Weights and optimizer are then as they were."""


class TrainerState(NamedTuple):
    """All that training has changed. The tensors are fp32, under the weights' Hugging Face names."""

    masters: Mapping[str, Tensor]
    means: Mapping[str, Tensor]
    """Adam's first moment."""
    squares: Mapping[str, Tensor]
    """Adam's second moment."""
    updates: int
    """Those applied so far. It is Adam's count for every weight, and the learning rate's position."""
    microbatch_tokens: int
    """It decides the order in which gradients are summed, and so their last bits."""
    dtype: torch.dtype
    """What the model computed in."""


class Trainer(Protocol):
    def forward(self, traces: Sequence[Trace], *, reference: bool = False) -> Tensor:
        """Log-probabilities under the current weights, or under those that the run started from."""

    def forward_backward(self, traces: Sequence[Trace], loss: Loss, inputs: Mapping[str, Tensor]) -> Backward:
        """Adds the gradient of the summed loss to those since the last `step`."""

    def step(self, denominator: float) -> Update:
        """Divides the summed gradient, once, and applies it."""

    def weights(self) -> NamedWeights:
        """The weights that the model computes with. They are valid until the next `step`."""

    def state(self) -> TrainerState:
        """Views, not copies: they are valid until the next `step`."""

    def load_state(self, state: TrainerState) -> None:
        """Goes on from `state`. The reference stays the model that this trainer started from."""
