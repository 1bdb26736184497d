"""The policy for finished groups. Users' files import this, so it imports neither PyTorch nor pydantic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from milepost.trace import Group

if TYPE_CHECKING:
    from milepost.config import ScheduleConfig

Verdict = Literal["keep", "retry", "discard", "stale"]


class Buffer:
    """Decides which finished groups are held, and which of them make the next batch. Override either method.

    Whatever a subclass decides, no group is trained past the staleness limit, or twice, and a checkpoint
    knows every prompt that is still owed.
    """

    def __init__(self, config: ScheduleConfig, batch_size: int) -> None:
        self.config, self.batch_size = config, batch_size

    def judge(self, group: Group, staleness: int) -> Verdict:
        """Called once, as the group finishes."""
        return "discard" if self.config.replace_flat_groups and group.is_flat else "keep"

    def choose(self, held: Sequence[Group], running: Sequence[int], version: int) -> Sequence[Group]:
        """`batch_size` of the held groups, or none to wait. There are enough, and the oldest come first.

        `running` has the version at which each unfinished group began, and `version` is the trainer's.
        """
        batch, spare = held[: self.batch_size], held[self.batch_size :]
        if running and self.config.on_stale == "wait":
            if version - min(running) >= self.config.max_staleness:
                return ()  # The usual reason to wait, found without sorting.
            # The rest must fit into the following steps, oldest first, each before its own limit.
            for place, began in enumerate(sorted([*running, *(group.version for group in spare)])):
                if version + 1 + place // self.batch_size - began > self.config.max_staleness:
                    return ()
        return batch
