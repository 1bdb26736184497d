"""A held-out evaluation, in a few lines for a person to read."""

from collections.abc import Sequence
from dataclasses import dataclass

from milepost.trace import Episode

_SHOWN_EPISODES = 3
_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class Evaluation:
    step: int
    reward: float | None
    episodes: Sequence[Episode]

    @property
    def is_accuracy(self) -> bool:
        return all(episode.score.reward in (0, 1, None) for episode in self.episodes)


def describe_evaluation(evaluation: Evaluation, first: Evaluation | None) -> str:
    count = f"n = {len(evaluation.episodes)}"
    if unscored := sum(episode.score.reward is None for episode in evaluation.episodes):
        count += f", {unscored} unscored"
    heading = (
        f"held-out {_result(evaluation)} at step {evaluation.step} ({count}){_change(evaluation, first)}"
    )
    return "\n".join([heading, *map(_describe_episode, evaluation.episodes[:_SHOWN_EPISODES])])


def _result(evaluation: Evaluation) -> str:
    if evaluation.reward is None:
        return "reward unknown"
    return (
        f"accuracy {evaluation.reward:.1%}" if evaluation.is_accuracy else f"reward {evaluation.reward:.3f}"
    )


def _change(evaluation: Evaluation, first: Evaluation | None) -> str:
    if first is None or first.reward is None or evaluation.reward is None:
        return ""
    change = evaluation.reward - first.reward
    amount = f"{100 * change:+.1f} points" if evaluation.is_accuracy else f"{change:+.3f}"
    return f", {amount} since step {first.step}"


def _describe_episode(episode: Episode) -> str:
    messages, reward = episode.example.messages, episode.score.reward
    question = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
    return (
        f"  prompt: {_excerpt(str(question.get('content')))}\n"
        f"   reply: {_excerpt(episode.text)}\n"
        f"  reward: {'unscored' if reward is None else f'{reward:g}'}"
    )


def _excerpt(text: str) -> str:
    """One line that keeps both ends, because a reply's answer comes last."""
    half = _SHOWN_CHARACTERS // 2
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[:half]} ... {text[-half:]}"
    return text.replace("\n", "\\n")
