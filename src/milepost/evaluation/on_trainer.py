"""The loss on held-out demonstrations, which needs no engine."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial

from milepost.evaluation.deadline import Deadline
from milepost.evaluation.results import Measured, Result
from milepost.trace import Episode
from milepost.trainers import Trainer

AddUp = Callable[[Sequence[Episode]], Mapping[str, float]]
"""Gives their summed `loss`. Its mean is over their `tokens` if it counts any, and else over them."""
_EPISODES_PER_PASS = 256
"""A deadline or an interrupt waits for no more than these."""


class HeldOutLoss:
    """The weights hold still because the loop waits."""

    in_background = False

    def __init__(self, sets: Mapping[str, Sequence[Episode]], add_up: AddUp, thread: Executor) -> None:
        self.names = tuple(sets)
        self._sets, self._add_up, self._thread = sets, add_up, thread

    async def hold_weights(self, step: int) -> None:
        pass

    async def run(self, step: int, deadline: Deadline) -> list[Result]:
        return [await deadline.run(f"Measuring {name}", partial(self._measure, name)) for name in self.names]

    async def close(self) -> None:
        pass

    async def _measure(self, name: str) -> Result:
        episodes, sums = self._sets[name], dict[str, float]()
        for start in range(0, len(episodes), _EPISODES_PER_PASS):
            passing = self._thread.submit(self._add_up, episodes[start : start + _EPISODES_PER_PASS])
            sums = {key: sums.get(key, 0) + own for key, own in (await asyncio.wrap_future(passing)).items()}
        loss = sums.pop("loss") / sums.get("tokens", len(episodes))
        return Measured(name, {"loss": loss, "n": len(episodes), **sums})


def token_losses(trainer: Trainer, episodes: Sequence[Episode]) -> dict[str, float]:
    logprobs = trainer.forward([episode.trace for episode in episodes]).logprobs
    return {"loss": -logprobs.double().sum().item(), "tokens": len(logprobs)}
