"""A set's numbers. The prompt is the unit, because the samples of one prompt are not independent."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

from milepost.config import EvalConfig
from milepost.evaluation.results import Numbers
from milepost.trace import Floats, Group


def estimate(groups: Sequence[Group], config: EvalConfig) -> Numbers:
    """An unscored episode is neither a pass nor a miss: it counts as if it had not been drawn."""
    episodes = [episode for group in groups for episode in group.episodes]
    prompts = [rewards for group in groups if (rewards := _rewards(group))]
    scored = sum(map(len, prompts))
    numbers = {
        **_mean_and_stderr("reward", [fmean(rewards) for rewards in prompts]),
        "n": scored,
        "unscored": len(episodes) - scored,
        "prompts": len(prompts),
        "truncated": fmean(episode.is_truncated for episode in episodes),
    }
    for k in _sizes(config.samples_per_prompt):
        chances = [_pass_at(k, rewards, config.pass_reward) for rewards in prompts if len(rewards) >= k]
        numbers |= _mean_and_stderr(f"pass@{k}", chances)
    if divergences := [ratios.mean() for group in groups if len(ratios := _log_ratios(group))]:
        numbers |= _mean_and_stderr("teacher_kl", list(map(float, divergences)))
    return numbers


def _log_ratios(group: Group) -> Floats:
    """Of the student to its teacher, for each token. Their mean estimates the reverse KL divergence."""
    ratios = [np.empty(0, np.float32)]
    for episode in group.episodes:
        if episode.teacher_logprobs is not None:
            sampled = np.concatenate([record.logprobs for _, record in episode.trace.sampled_spans()])
            ratios.append(sampled - episode.teacher_logprobs)
    return np.concatenate(ratios)


def _rewards(group: Group) -> list[float]:
    return [episode.score.reward for episode in group.episodes if episode.score.reward is not None]


def _sizes(samples: int) -> list[int]:
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})


def _pass_at(k: int, rewards: Sequence[float], pass_reward: float) -> float:
    """The share of the subsets of size k that hold a pass: the estimator of Chen et al. (2021)."""
    misses = sum(reward < pass_reward for reward in rewards)
    return 1 - math.comb(misses, k) / math.comb(len(rewards), k)


def _mean_and_stderr(name: str, values: Sequence[float]) -> Numbers:
    return {
        name: fmean(values) if values else None,
        f"{name}_stderr": stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None,
    }
