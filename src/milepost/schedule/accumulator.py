"""One optimizer update, from as many passes as a user's loop asks for."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from milepost.algorithms import Algorithm, policy_loss
from milepost.algorithms.advantages import Credit
from milepost.algorithms.own import EpisodeTokens, OwnLoss, by_turn
from milepost.config import AlgorithmConfig
from milepost.schedule.learner import Learner, Lesson, Share
from milepost.trace import Episode, Trace
from milepost.trainers import Backward


class Accumulator:
    def __init__(self, learner: Learner, warn: Callable[[str], None]) -> None:
        self._learner, self._trainer, self._warn = learner, learner.trainer, warn
        self._traces: list[Trace] = []
        self._passes: list[Backward] = []

    def add(
        self,
        episodes: Sequence[Episode],
        advantages: Sequence[Any],
        loss: Callable[[EpisodeTokens], Tensor] | None,
    ) -> None:
        if not all(isinstance(episode, Episode) for episode in episodes):
            raise TypeError("forward_backward takes episodes, such as those of a group's `scored`")
        if len(advantages) != len(episodes):
            raise ValueError(f"{len(episodes)} episodes were given {len(advantages)} advantages")
        credit = {
            e.id: Credit.of_turns(e, by_turn(e, own)) for e, own in zip(episodes, advantages, strict=True)
        }
        if len(credit) < len(episodes):
            raise ValueError("an episode is given twice. To count it twice, make two calls")
        if not (episodes := [episode for episode in episodes if episode.trace.leaves]):
            return
        traces, known = (
            [episode.trace for episode in episodes],
            self._learner.logprobs_at_start(episodes, is_first=True),
        )
        # Nothing is added to a user's loss, which could not tell that its own correction came on top of ours.
        algorithm = (
            self._learner.algorithm
            if loss is None
            else Algorithm(AlgorithmConfig(correction="none"), 0, loss=OwnLoss("loss", loss))
        )
        inputs = algorithm.inputs(episodes, credit, known, partial(self._trainer.forward, traces), False)
        try:
            backward = self._trainer.forward_backward(traces, partial(policy_loss, algorithm.config), inputs)
        except Exception:
            self._warn(
                "A pass failed part-way, so the whole step's gradient is dropped. Make its calls again."
            )
            self._passes, self._traces = [], []
            self._trainer.step(math.nan)
            raise
        self._passes.append(backward)
        self._traces += traces

    def step(self) -> Lesson:
        """Without any token, the weights and the optimizer stay as they are."""
        (passes, traces), (self._passes, self._traces) = (self._passes, self._traces), ([], [])
        if not passes:
            return Lesson({}, [], self._learner.has_learnt)
        whole = Backward.joined(passes)
        tokens = int(whole.sums.pop("tokens"))
        share = Share(traces, whole, tokens, self._trainer.step(max(tokens, 1)))
        self._learner.watch(share.update, share.has_skipped)
        return Lesson({}, [share], self._learner.has_learnt)
