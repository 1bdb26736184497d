"""Notes when each episode of a group was sampled, waited for its agent, and was scored."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from milepost.trace import Ints, Stretch

SAMPLING, TOOLS, REWARD = "sampling", "tools", "reward"


class Stopwatch:
    def __init__(self) -> None:
        self.stretches: defaultdict[str, list[Stretch]] = defaultdict(list)
        """By episode id. An episode's overlap only where it had several requests at once."""

    def sampled(self, episode: str, began: float, versions: Sequence[int] | Ints) -> None:
        """From `began` until now. `versions` are those of the weights, in the order of their use."""
        ends = (int(versions[0]), int(versions[-1])) if len(versions) else None
        self.stretches[episode].append(Stretch(SAMPLING, began, time.time(), ends))

    @contextmanager
    def playing(self, episode: str) -> Iterator[None]:
        """Whenever an agent has no request on an engine, it is its tools that the episode waits for."""
        idle_since, own = time.time(), self.stretches[episode]
        yield
        for request in sorted(own, key=lambda stretch: stretch.began):
            if request.began > idle_since:
                own.append(Stretch(TOOLS, idle_since, request.began))
            idle_since = max(idle_since, request.ended)
        own.append(Stretch(TOOLS, idle_since, time.time()))

    @contextmanager
    def scoring(self, *episodes: str) -> Iterator[None]:
        began = time.time()
        yield
        for episode in episodes:
            self.stretches[episode].append(Stretch(REWARD, began, time.time()))
