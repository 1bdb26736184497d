"""From scored groups to optimizer updates."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from milepost.algorithms import Algorithm, policy_loss
from milepost.algorithms.advantages import Credit, Doubles
from milepost.algorithms.algorithm import Columns, by_episode
from milepost.algorithms.losses import learns_only_from_advantages
from milepost.schedule.critic import Critic, Fit
from milepost.schedule.learning import Learning, deal
from milepost.trace import Episode, Group, Trace
from milepost.trainers import Backward, Trainer, Update


class Share(NamedTuple):
    """The traces of one optimizer update, and what came of them."""

    traces: list[Trace]
    backward: Backward
    tokens: int
    """In the loss."""
    update: Update
    fit: Fit | None = None

    @property
    def has_skipped(self) -> bool:
        """For a gradient that was not finite, the policy's or the critic's."""
        return not self.update.applied or bool(self.fit and not self.fit.update.applied)


class Lesson(NamedTuple):
    advantages: dict[str, list[float]]
    """By episode id and turn."""
    shares: list[Share]
    """In order. Empty when no episode was scored."""
    has_learnt: bool
    """Whether any update so far, in this step or before, has had a gradient."""


@dataclass
class Learner(Learning[Lesson]):
    trainer: Trainer
    algorithm: Algorithm
    updates_per_step: int
    critic: Critic | None = None
    is_exact: bool = False
    """Whether the trainer gives a token the very log-probability that it was drawn with."""

    def learn(
        self, groups: Sequence[Group], taught: Mapping[str, Columns] | None = None, version: int | None = None
    ) -> Lesson:
        algorithm, batches = self.algorithm, self._deal(groups)
        # These come first, while the weights are still those that the step started with.
        known = [self.logprobs_at_start(batch, batch is batches[0], version) for batch in batches]
        costs = ChainMap(*map(algorithm.kl_costs, batches, known))
        values = ChainMap(*map(self._values, batches))
        credit, shares = algorithm.credit(groups, costs, values), list[Share]()
        flat = self._without_advantage(groups, credit)
        for batch, own in zip(batches, known, strict=True):
            traces = [episode.trace for episode in batch]
            inputs = algorithm.inputs(batch, credit, own, partial(self.trainer.forward, traces), bool(shares))
            if taught:
                inputs |= {
                    name: torch.cat([taught[e.id][name] for e in batch]) for name in taught[batch[0].id]
                }
            traces, backward = self._pass(traces, inputs, [episode.id in flat for episode in batch])
            tokens = int(backward.sums.pop("tokens", len(backward.scores.logprobs)))
            update = self.trainer.step(max(tokens, 1))
            shares.append(Share(traces, backward, tokens, update, self._fit(batch, values, credit)))
            self.watch(update, shares[-1].has_skipped)
        return Lesson({name: own.by_turn for name, own in credit.items()}, shares, self.has_learnt)

    def _without_advantage(self, groups: Sequence[Group], credit: Mapping[str, Credit]) -> set[str]:
        """The episodes of whole groups, whose prompt would else be computed in both kinds of pass."""
        names = ([episode.id for episode in self.algorithm.trained(group)] for group in groups)
        return {name for own in names if not any(credit[n].by_token.any() for n in own) for name in own}

    def _pass(
        self, traces: list[Trace], inputs: Columns, are_flat: list[bool]
    ) -> tuple[list[Trace], Backward]:
        """Those with no gradient are measured and counted like the rest, and come last in the result."""
        config = self.algorithm.config
        run, loss = self.trainer.forward_backward, partial(policy_loss, config)
        if not any(are_flat) or not learns_only_from_advantages(config, inputs):
            return traces, run(traces, loss, inputs)
        ordered, parts = [], []
        for has_gradient in (True, False):
            chosen = [is_flat != has_gradient for is_flat in are_flat]
            rows = torch.from_numpy(np.repeat(chosen, [trace.sampled_tokens for trace in traces]))
            if own := list(compress(traces, chosen)):
                columns = {name: column[rows] for name, column in inputs.items()}
                parts.append(run(own, loss, columns, has_gradient=has_gradient))
                ordered += own
        return ordered, Backward.joined(parts)

    def _values(self, episodes: list[Episode]) -> dict[str, Doubles]:
        return by_episode(episodes, self.critic.values([e.trace for e in episodes])) if self.critic else {}

    def _fit(
        self, episodes: list[Episode], values: Mapping[str, Doubles], credit: Mapping[str, Credit]
    ) -> Fit | None:
        if not self.critic:
            return None
        columns = ([values[e.id] for e in episodes], [credit[e.id].returns for e in episodes])
        before, returns = (torch.from_numpy(np.concatenate(parts)).float() for parts in columns)
        return self.critic.learn([episode.trace for episode in episodes], before, returns)

    def _deal(self, groups: Sequence[Group]) -> list[list[Episode]]:
        hands = deal(groups, self.updates_per_step)
        return [own for hand in hands if (own := [e for g in hand for e in self.algorithm.trained(g)])]

    def logprobs_at_start(
        self, episodes: list[Episode], is_first: bool, version: int | None = None
    ) -> dict[str, Tensor]:
        traces, known = [episode.trace for episode in episodes], {}
        if self.algorithm.needs_start_logprobs(is_first):
            known["start_logprobs"] = self._logprobs_under(version, traces)
        if self.algorithm.config.kl_coef:
            known["reference_logprobs"] = self.trainer.forward(traces, reference=True).logprobs
        return known

    def _logprobs_under(self, version: int | None, traces: list[Trace]) -> Tensor:
        """They are known if this version drew every token. The gap comes from the pass that trains."""
        if self.is_exact and all(
            (own == version).all() for trace in traces for own in trace.oldest_versions()
        ):
            drawn = [record.logprobs for trace in traces for _, record in trace.sampled_spans()]
            return torch.from_numpy(np.concatenate(drawn))
        return self.trainer.forward(traces).logprobs
