"""Stops a run whose buffer keeps nothing, and shows what it has been given."""

from collections import Counter

from milepost.content import text_of
from milepost.errors import RunError
from milepost.schedule.buffer import Verdict
from milepost.trace import Episode, Group

_SHOWN_REWARDS = 5
_SHOWN_CHARACTERS = 500


class Refusals:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._groups = self._truncated = 0
        self._rewards: Counter[float | None] = Counter()

    def note(self, group: Group, verdict: Verdict) -> None:
        if verdict == "keep":
            self._groups = self._truncated = 0
            self._rewards.clear()
            return
        self._groups += 1
        self._truncated += sum(episode.is_truncated for episode in group.episodes)
        self._rewards.update(episode.score.reward for episode in group.episodes)
        if self._groups >= self._limit:
            raise RunError(self._explain(group))

    def _explain(self, group: Group) -> str:
        episodes, sample = self._rewards.total(), group.episodes[0]
        rewards = ", ".join(
            f"{'unscored' if reward is None else f'{reward:g}'} ({count / episodes:.0%})"
            for reward, count in self._rewards.most_common(_SHOWN_REWARDS)
        )
        is_text = type(sample) is Episode
        return (
            f"The buffer has refused {self._groups} groups in a row, so no batch fills. If the reward is "
            "right, give the model prompts that it sometimes solves, or raise schedule.max_refused_groups.\n"
            f"  rewards: {rewards}\n"
            + f"  truncated: {self._truncated / episodes:.0%} of the replies hit rollout.max_new_tokens\n"
            * is_text
            + f"  prompt: {text_of(sample.example.messages[-1].get('content'))[-_SHOWN_CHARACTERS:]!r}"
            + f"\n  reply: {sample.text[-_SHOWN_CHARACTERS:]!r}" * is_text
        )
