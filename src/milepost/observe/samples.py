"""Episodes as flat records, one per root-to-leaf sequence."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost.trace import Group, Span


def sample_records(
    groups: Sequence[Group], advantages: Mapping[str, float], max_episodes: int
) -> Iterator[dict[str, Any]]:
    episodes = ((group, episode) for group in groups for episode in group.episodes)
    for group, episode in islice(episodes, max_episodes):
        for leaf in episode.trace.leaves:
            spans = [_token_columns(span) for span in leaf.path()]
            yield {
                "example_id": episode.example.id,
                "group_id": group.id,
                "episode_id": episode.id,
                "reward": episode.score.reward,
                "reward_parts": episode.score.parts,
                "failure": episode.score.failure,
                "advantage": advantages.get(episode.id),
                "finish": episode.finish,
                "text": episode.text,
                **{name: np.concatenate([span[name] for span in spans]) for name in spans[0]},
            }


def _token_columns(span: Span) -> dict[str, NDArray[Any]]:
    length, sampled = len(span.tokens), span.sampled
    return {
        "tokens": span.tokens,
        "loss_mask": np.full(length, 1 if sampled else 0),
        "logprobs": sampled.logprobs if sampled else np.zeros(length, np.float32),
        "versions": sampled.versions if sampled else np.full(length, -1),
    }
