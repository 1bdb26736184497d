"""Credit for each episode."""

import math
import statistics
from collections.abc import Iterable

from milepost.config import AlgorithmConfig
from milepost.trace import Group

_ROUNDING = 1e-6
"""Rewards closer than this, relatively, differ by fp32 rounding alone. Scaling would make that a signal."""


def group_advantages(groups: Iterable[Group], config: AlgorithmConfig) -> dict[str, float]:
    """By episode id: the reward less its group's mean, as in GRPO (Shao et al., 2024).

    An unscored episode has no entry, and no effect on the others.
    """
    advantages: dict[str, float] = {}
    for group in groups:
        rewards = {
            episode.id: episode.score.reward for episode in group.episodes if episode.score.reward is not None
        }
        advantages |= zip(rewards, _centre(list(rewards.values()), config.scale_advantages), strict=True)
    return advantages


def _centre(rewards: list[float], scale: bool) -> list[float]:
    if not rewards or math.isclose(min(rewards), max(rewards), rel_tol=_ROUNDING, abs_tol=_ROUNDING**2):
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards) if scale else 1.0
    return [(reward - mean) / spread for reward in rewards]
