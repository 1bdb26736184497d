"""Written episodes in the place of rollout."""

from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

from milepost.data import Order
from milepost.schedule.ledger import Batch
from milepost.schedule.stateless import Stateless
from milepost.trace import Episode, Group


class Demonstrations(Stateless):
    def __init__(self, order: Order[Episode], batch_size: int) -> None:
        self._order, self._batch_size = order, batch_size

    async def next_batch(self, version: int, report: Callable[[str], None]) -> Batch:
        groups = []
        for position in range(version * self._batch_size, (version + 1) * self._batch_size):
            epoch, episode = self._order.at(position)
            # A trace of its own, since a step across two epochs may hold a row twice.
            episode = replace(episode, id=f"{episode.id}/{epoch}", trace=deepcopy(episode.trace))
            groups.append(Group(episode.id, (episode,)))
        return Batch(groups, 0, 0, Counter(), [])
