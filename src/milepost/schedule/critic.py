"""A second model, which learns what reward is still to come."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from milepost.algorithms.losses import value_loss
from milepost.trace import Trace
from milepost.trainers import Trainer, Update


class Fit(NamedTuple):
    """Of one update, with an entry for each sampled token."""

    values: Tensor
    """At the start of the step."""
    returns: Tensor
    update: Update


@dataclass(frozen=True)
class Critic:
    trainer: Trainer
    takes_turns_with: Trainer | None = None
    """The policy's, if it has other processes on the same GPUs. Each then frees its memory for the other."""

    def values(self, traces: Sequence[Trace]) -> Tensor:
        self._release(self.takes_turns_with)
        values = self.trainer.forward(traces).values
        self._release(self.trainer)
        return values

    def learn(self, traces: Sequence[Trace], values: Tensor, returns: Tensor) -> Fit:
        self._release(self.takes_turns_with)
        self.trainer.forward_backward(traces, value_loss, {"returns": returns})
        update = self.trainer.step(len(returns))
        self._release(self.trainer)
        return Fit(values, returns, update)

    def _release(self, trainer: Trainer | None) -> None:
        if trainer and self.takes_turns_with:
            trainer.release_memory()
