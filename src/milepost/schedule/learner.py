"""From scored groups to optimizer updates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from milepost.algorithms import clipped_policy_loss, group_advantages
from milepost.config import AlgorithmConfig
from milepost.trace import Episode, Group, Trace
from milepost.trainers import Backward, Trainer, Update


class Share(NamedTuple):
    """The traces of one optimizer update, and what came of them."""

    traces: list[Trace]
    backward: Backward
    update: Update


class Lesson(NamedTuple):
    advantages: dict[str, float]
    shares: list[Share]
    """In order. Empty when no episode was scored."""


@dataclass(frozen=True)
class Learner:
    trainer: Trainer
    config: AlgorithmConfig
    updates_per_step: int

    def learn(self, groups: Sequence[Group]) -> Lesson:
        advantages = group_advantages(groups, self.config)
        scored = [[episode for episode in group.episodes if episode.id in advantages] for group in groups]
        dealt = (scored[start :: self.updates_per_step] for start in range(self.updates_per_step))
        batches = [
            episodes for hand in dealt if (episodes := [episode for group in hand for episode in group])
        ]
        # All inputs come first, while the weights are still those that the step started with.
        inputs = [self._inputs(batch, advantages, first=batch is batches[0]) for batch in batches]

        shares = []
        for batch, batch_inputs in zip(batches, inputs, strict=True):
            traces = [episode.trace for episode in batch]
            backward = self.trainer.forward_backward(
                traces, partial(clipped_policy_loss, self.config), batch_inputs
            )
            shares.append(Share(traces, backward, self.trainer.step(len(backward.scores.logprobs))))
        return Lesson(advantages, shares)

    def _inputs(
        self, episodes: list[Episode], advantages: dict[str, float], first: bool
    ) -> dict[str, Tensor]:
        traces = [episode.trace for episode in episodes]
        lengths = torch.tensor([trace.sampled_tokens for trace in traces])
        inputs = {
            "advantages": torch.tensor([advantages[episode.id] for episode in episodes]).repeat_interleave(
                lengths
            )
        }
        if not first:
            inputs["start_logprobs"] = self.trainer.forward(traces)
        if self.config.kl_coef:
            inputs["reference_logprobs"] = self.trainer.forward(traces, reference=True)
        return inputs
