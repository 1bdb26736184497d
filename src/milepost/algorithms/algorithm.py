"""From an algorithm's settings to the credit for a batch, and to the inputs of its loss."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from milepost.algorithms.advantages import (
    Credit,
    Doubles,
    centred,
    generalised_advantages,
    group_advantages,
    returns_to_go,
)
from milepost.algorithms.corrections import correct, log_ratio
from milepost.algorithms.own import OwnAdvantage, OwnLoss
from milepost.config import AlgorithmConfig
from milepost.models import TokenScores
from milepost.trace import Episode, Group

Columns = dict[str, Tensor]
"""Each has an entry for every sampled token of some episodes."""


class Algorithm:
    def __init__(
        self,
        config: AlgorithmConfig,
        turn_tokens: int,
        episode_tokens: int | None = None,
        loss: OwnLoss | None = None,
    ) -> None:
        """Takes the limits on sampled tokens. Raises InputError if a user's function does not load."""
        self.config, self._recipe = config, config.recipe
        self._turn_tokens, self._episode_tokens = turn_tokens, episode_tokens
        self._own_advantage = OwnAdvantage.load(setting) if (setting := config.own("advantage")) else None
        self._own_loss = OwnLoss.load(setting) if (setting := config.own("loss")) else loss
        self._charges_kl = bool(config.kl_coef) and self._recipe.kl_estimator == "k1"

    def trained(self, group: Group) -> Sequence[Episode]:
        """A demonstration needs no score."""
        episodes = group.episodes if self._recipe.advantage == "uniform" else group.scored
        return [episode for episode in episodes if episode.trace.leaves]

    def needs_start_logprobs(self, is_first: bool) -> bool:
        """Whether an update needs them ahead. A step's first gets them from its own pass too."""
        if not is_first:
            return self._recipe.loss != "likelihood"
        counts_live_tokens = self._recipe.correction == "mask" and self._recipe.average != "token"
        return self._charges_kl or counts_live_tokens

    def kl_costs(self, episodes: Sequence[Episode], known: Columns) -> dict[str, Doubles]:
        """By episode id: what each token takes from the reward."""
        if not self._charges_kl:
            return {}
        costs = self.config.kl_coef * log_ratio(known["start_logprobs"], known["reference_logprobs"]).double()
        return by_episode(episodes, costs)

    def credit(
        self,
        groups: Sequence[Group],
        costs: Mapping[str, Doubles],
        values: Mapping[str, Doubles] | None = None,
    ) -> dict[str, Credit]:
        """By episode id, like a critic's `values`. An unscored episode has none, unless it is written."""
        if self._recipe.advantage in ("uniform", "none"):
            each = float(self._recipe.advantage == "uniform")
            return {e.id: Credit.of_turns(e, [each] * len(e.turns)) for g in groups for e in self.trained(g)}
        by_token = self._recipe.advantage in ("reinforce++", "gae")
        groups = [
            replace(group, episodes=tuple(self._charged(e, {} if by_token else costs) for e in group.scored))
            for group in groups
        ]
        episodes = [episode for group in groups for episode in group.episodes]
        scale = self._recipe.scale_advantages
        if self.config.has_critic:
            assert values is not None
            decays = self.config.discount, self.config.gae_lambda
            credit = {
                e.id: generalised_advantages(e, costs.get(e.id), values[e.id], *decays)
                for e in episodes
                if e.id in values
            }
            return centred(credit, scale) if scale else credit
        if by_token:
            return centred({e.id: returns_to_go(e, costs.get(e.id)) for e in episodes}, scale)
        by_turn = (
            self._own_advantage(groups) if self._own_advantage else group_advantages(groups, self.config)
        )
        return {episode.id: Credit.of_turns(episode, by_turn[episode.id]) for episode in episodes}

    def inputs(
        self,
        episodes: Sequence[Episode],
        credit: Mapping[str, Credit],
        known: Columns,
        score_now: Callable[[], TokenScores],
        has_moved: bool,
    ) -> Columns:
        """For `policy_loss`. `known` needs `start_logprobs` once an update `has_moved` the step's weights."""
        sampled = [record.logprobs for episode in episodes for _, record in episode.trace.sampled_spans()]
        inputs = known | {
            "advantages": torch.from_numpy(np.concatenate([credit[e.id].by_token for e in episodes])).float(),
            "sampled_logprobs": torch.from_numpy(np.concatenate(sampled)),
        }
        lengths = _lengths(episodes)
        if self._recipe.average != "token":
            inputs["shares"] = self._shares(inputs, lengths)
        if self._own_loss:
            now = score_now()
            start = inputs.setdefault("start_logprobs", now.logprobs)
            weights = correct(self.config, start, inputs["sampled_logprobs"]).weights * inputs.get(
                "shares", 1.0
            )
            inputs |= self._own_loss.linearised(episodes, now, inputs, weights)
        elif self._recipe.loss == "gspo" and has_moved:
            parts = log_ratio(score_now().logprobs, inputs["start_logprobs"]).split(lengths)
            inputs["episode_log_ratios"] = torch.cat([part.mean().expand_as(part) for part in parts])
        return inputs

    def _shares(self, inputs: Columns, lengths: list[int]) -> Tensor:
        """Weights under which the mean over the tokens in the loss is the recipe's average."""
        sampled = inputs["sampled_logprobs"]
        live = correct(self.config, inputs.get("start_logprobs", sampled), sampled).live
        counts = torch.stack([part.sum() for part in live.split(lengths)]).double()
        mean_count = counts.sum() / counts.count_nonzero().clamp(min=1)
        if self._recipe.average == "constant":
            counts = torch.full_like(counts, self._episode_tokens or self._turn_tokens)
        return (mean_count / counts.clamp(min=1)).float().repeat_interleave(torch.tensor(lengths))

    def _charged(self, episode: Episode, costs: Mapping[str, Doubles]) -> Episode:
        """With its penalties taken from its outcome."""
        penalty = self._length_penalty(episode) + float(np.sum(costs.get(episode.id, 0.0)))
        assert episode.score.reward is not None
        return replace(episode, score=replace(episode.score, reward=episode.score.reward - penalty))

    def _length_penalty(self, episode: Episode) -> float:
        """DAPO's soft punishment of overlong replies, by the limit that the episode came nearest to."""
        if not self._recipe.length_penalty:
            return 0.0
        if episode.finish == "length" or episode.limit in ("tokens", "context"):  # By whichever limit.
            return self._recipe.length_penalty
        by_turn, share = (
            np.bincount(episode.trace.turns_of_tokens(), minlength=1),
            self.config.length_penalty_share,
        )
        used = max(by_turn.max() / self._turn_tokens, by_turn.sum() / (self._episode_tokens or np.inf))
        return self._recipe.length_penalty * float(np.clip((used - 1) / share + 1, 0, 1))


def describe_recipe(config: AlgorithmConfig, updates_per_step: int) -> str | None:
    """What a name has decided, which no config shows. Nothing where there is no choice to tell of."""
    if (recipe := config.recipe) == AlgorithmConfig().recipe or config.name in ("sft", "distill"):
        return None
    idle = {"replace_flat_groups", *config.idle_settings()}
    values = (f"{key} = {json.dumps(value)}" for key, value in recipe._asdict().items() if key not in idle)
    unclipped = " With one update in a step, nothing is clipped." * (updates_per_step == 1)
    return f"Algorithm {config.name}: {', '.join(values)}.{unclipped}"


def by_episode(episodes: Sequence[Episode], column: Tensor) -> dict[str, Doubles]:
    parts = column.double().split(_lengths(episodes))
    return {episode.id: part.numpy() for episode, part in zip(episodes, parts, strict=True)}


def _lengths(episodes: Sequence[Episode]) -> list[int]:
    return [episode.trace.sampled_tokens for episode in episodes]
