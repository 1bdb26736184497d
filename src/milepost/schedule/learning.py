"""What the loop asks of whatever turns scored groups into updates."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from milepost.algorithms.algorithm import Columns
from milepost.errors import RunError
from milepost.trace import Group
from milepost.trainers import Update

L = TypeVar("L")
_MAX_SKIPPED_UPDATES = 10


class Learning(ABC, Generic[L]):
    """`L` tells a recorder what came of a step."""

    has_learnt = False
    """Whether any update so far has had a gradient."""
    _skipped_in_a_row = 0

    @abstractmethod
    def learn(
        self, groups: Sequence[Group], taught: Mapping[str, Columns] | None = None, version: int | None = None
    ) -> L:
        """`taught` holds what teachers add to each episode's inputs, and `version` is the trainer's."""

    def state(self) -> dict[str, Any]:
        return {"has_learnt": self.has_learnt, "skipped_in_a_row": self._skipped_in_a_row}

    def load_state(self, state: dict[str, Any]) -> None:
        self.has_learnt, self._skipped_in_a_row = state["has_learnt"], state["skipped_in_a_row"]

    def watch(self, update: Update, has_skipped: bool) -> None:
        self.has_learnt |= update.applied and update.grad_norm > 0
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if has_skipped else 0
        if self._skipped_in_a_row >= _MAX_SKIPPED_UPDATES:
            raise RunError(
                f"The gradient was not finite {_MAX_SKIPPED_UPDATES} times in a row, so training has "
                "diverged. Lower train.lr."
            )


def deal(groups: Sequence[Group], updates: int) -> list[list[Group]]:
    """The groups of each update. Each dataset is spread over them."""
    ordered = sorted(groups, key=lambda group: group.dataset)
    return [ordered[start::updates] for start in range(updates)]
