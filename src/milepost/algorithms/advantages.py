"""Credit for each turn of each episode, and for each token."""

import statistics
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milepost.config import AlgorithmConfig
from milepost.trace import Episode, Group, all_equal

Doubles = NDArray[np.float64]
_NONE: Doubles = np.empty(0)


class Credit(NamedTuple):
    by_turn: list[float]
    """That of each one's first token."""
    by_token: Doubles
    """In the order of its trace's sampled spans."""
    returns: Doubles = _NONE
    """What a critic is to learn for each token, if there is one."""

    @classmethod
    def of_turns(cls, episode: Episode, by_turn: list[float]) -> "Credit":
        return cls(by_turn, np.array(by_turn, np.float64)[episode.trace.turns_of_tokens()])


def group_advantages(groups: Iterable[Group], config: AlgorithmConfig) -> dict[str, list[float]]:
    """By episode id and turn: the reward less the mean of its group (GRPO), or of the rest of it (RLOO).

    Where turns earn rewards, each is judged on what came from it on, against the same depth of the others.
    An unscored episode has no entry, and no effect on the others.
    """
    advantages: dict[str, list[float]] = {}
    for group in groups:
        by_depth = [_centre(returns, config) for returns in group.returns()]
        for place, episode in enumerate(group.scored):
            depths = episode.depths or [0]
            advantages[episode.id] = [by_depth[min(depth, len(by_depth) - 1)][place] for depth in depths]
    return advantages


def _centre(rewards: list[float], config: AlgorithmConfig) -> list[float]:
    if all_equal(rewards):
        return [0.0] * len(rewards)
    recipe, count = config.recipe, len(rewards)
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards) if recipe.scale_advantages else 1.0
    factor = count / (count - 1) if recipe.advantage == "rloo" else 1.0
    return [factor * (reward - mean) / spread for reward in rewards]


def returns_to_go(episode: Episode, costs: Doubles | None) -> Credit:
    """REINFORCE++: the reward from a token's turn on, less the `costs` of the tokens from it on."""
    if costs is None:
        return Credit.of_turns(episode, [episode.reward_from(depth) for depth in episode.depths or [0]])
    return generalised_advantages(episode, costs, np.zeros_like(costs), 1.0, 1.0)


def generalised_advantages(
    episode: Episode, costs: Doubles | None, values: Doubles, discount: float, gae_lambda: float
) -> Credit:
    """GAE (Schulman et al., 2016). Only sampled tokens are steps, so a tool's result discounts nothing.

    A turn's reward comes with its last token. Where several turns go on from one, their mean follows it.
    """
    depths, turns = episode.depths or [0], episode.trace.turns_of_tokens()
    places = np.split(turns.argsort(kind="stable"), np.bincount(turns, minlength=len(depths)).cumsum()[:-1])
    by_turn, by_token, decay = [0.0] * len(depths), np.empty_like(values), discount * gae_lambda
    following: list[list[tuple[float, float]]] = [[] for _ in depths]
    for turn, depth in reversed(list(enumerate(depths))):
        reward = episode.reward_from(depth) - (episode.reward_from(depth + 1) if following[turn] else 0.0)
        value, advantage = map(statistics.fmean, zip(*following[turn] or [(0.0, 0.0)], strict=True))
        own = places[turn]
        errors = (
            discount * np.append(values[own[1:]], value)
            - values[own]
            - (0.0 if costs is None else costs[own])
        )
        errors[-1] += reward + decay * advantage
        by_token[own[::-1]] = list(
            accumulate(errors[::-1].tolist(), lambda later, error: error + decay * later)
        )
        by_turn[turn] = float(by_token[own[0]])
        if episode.turns and (earlier := episode.turns[turn].continues) is not None:
            following[earlier].append((values[own[0]], by_turn[turn]))
    return Credit(by_turn, by_token, by_token + values)


def centred(credit: Mapping[str, Credit], scale: bool) -> dict[str, Credit]:
    """Less the mean over all the batch's tokens, and if it is to `scale`, over their standard deviation."""
    tokens = np.concatenate([np.empty(0), *(own.by_token for own in credit.values())])
    if not len(tokens) or all_equal([tokens.min(), tokens.max()]):
        mean, factor = 0.0, 0.0
    else:
        mean, factor = float(tokens.mean()), 1 / float(tokens.std(ddof=1)) if scale else 1.0
    return {
        name: Credit([(value - mean) * factor for value in by_turn], (by_token - mean) * factor, returns)
        for name, (by_turn, by_token, returns) in credit.items()
    }
