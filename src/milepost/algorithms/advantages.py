"""Credit for each episode."""

import statistics
from collections.abc import Iterable

from milepost.config import AlgorithmConfig
from milepost.trace import Group


def group_advantages(groups: Iterable[Group], config: AlgorithmConfig) -> dict[str, float]:
    """By episode id: the reward less its group's mean, as in GRPO (Shao et al., 2024).

    An unscored episode has no entry, and no effect on the others.
    """
    advantages: dict[str, float] = {}
    for group in groups:
        scored = [episode.id for episode in group.episodes if episode.score.reward is not None]
        credit = [0.0] * len(scored) if group.is_flat else _centre(group.rewards, config.scale_advantages)
        advantages |= zip(scored, credit, strict=True)
    return advantages


def _centre(rewards: list[float], scale: bool) -> list[float]:
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards) if scale else 1.0
    return [(reward - mean) / spread for reward in rewards]
