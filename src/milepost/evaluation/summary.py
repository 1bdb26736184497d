"""A set's result, in a few lines for a person to read."""

import re
from collections.abc import Mapping
from typing import Any

from milepost.content import text_of
from milepost.evaluation.results import Measured, Result, Skipped
from milepost.trace import Episode

Row = Mapping[str, Any]

_SHOWN_EPISODES = 3
_SHOWN_CHARACTERS = 200


def describe_result(
    result: Result, step: int | None = None, first: Row | None = None, *, replies: bool = True
) -> str:
    """`first` is the row of the set's first point, from which the change is given."""
    when = "" if step is None else f" at step {step}"
    if isinstance(result, Skipped):
        return f"held-out {result.name}: skipped{when}. {result.reason}"

    key = _main_key(row := result.row())
    is_accuracy = key == "reward" and _is_accuracy(result)
    heading = f"accuracy {_share(row, key)}" if is_accuracy else f"{key} {_amount(row, key)}"
    lines = [f"held-out {result.name}: {heading}{when}{_counts(row)}{_change(row, first, is_accuracy)}"]
    passes = [key for key, value in row.items() if re.fullmatch(r"pass@\d+", key) and value is not None]
    if key == "reward" and "teacher_kl" in row:
        lines.append(f"  teacher_kl {_amount(row, 'teacher_kl')}")
    if key == "reward" and len(passes) > 1 and any(row[key] for key in passes):
        show = _share if result.episodes else _amount  # A user's numbers may be percentages already.
        lines.append("  " + ", ".join(f"{key} {show(row, key)}" for key in passes))
    if failures := [episode.score.failure for episode in result.episodes if episode.score.failure]:
        lines.append(f"  the reward's first failure: {_excerpt(failures[0])}")
    if replies:
        lines.extend(map(_describe_episode, _samples(result)))
    return "\n".join(lines)


def _main_key(row: Row) -> str:
    if "teacher_kl" in row and not row["reward"]:
        return "teacher_kl"
    return "reward" if "reward" in row else "loss"


def _is_accuracy(result: Measured) -> bool:
    return bool(result.episodes) and all(episode.score.reward in (0, 1, None) for episode in result.episodes)


def _share(row: Row, key: str) -> str:
    return _with_stderr(row, key, ".1%")


def _amount(row: Row, key: str) -> str:
    return _with_stderr(row, key, ".3f")


def _with_stderr(row: Row, key: str, form: str) -> str:
    return " ± ".join(
        format(value, form) for value in (row[key], row.get(f"{key}_stderr")) if value is not None
    )


def _counts(row: Row) -> str:
    counts = [f"n = {row['n']}"] if "n" in row else []
    if row.get("unscored"):
        counts.append(f"{row['unscored']} unscored")
    return f" ({', '.join(counts)})" if counts else ""


def _change(row: Row, first: Row | None, is_accuracy: bool) -> str:
    if first is None or first.get(key := _main_key(row)) is None:
        return ""
    change = row[key] - first[key]
    amount = f"{100 * change:+.1f} points" if is_accuracy else f"{change:+.3f}"
    return f", {amount} since step {first['step']}"


def _samples(result: Measured) -> list[Episode]:
    """Of different prompts."""
    by_prompt: dict[str, Episode] = {}
    for episode in result.episodes:
        by_prompt.setdefault(episode.example.id, episode)
    return list(by_prompt.values())[:_SHOWN_EPISODES]


def _describe_episode(episode: Episode) -> str:
    messages, reward = episode.example.messages, episode.score.reward
    question = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
    lines = [f"  prompt: {_excerpt(text_of(question.get('content')))}"]
    lines += [f"   reply: {_excerpt(episode.text)}"] * bool(episode.text or episode.turns)
    return "\n".join([*lines, f"  reward: {'unscored' if reward is None else f'{reward:g}'}"])


def _excerpt(text: str) -> str:
    """One line that keeps both ends, because a reply's answer comes last."""
    half = _SHOWN_CHARACTERS // 2
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[:half]} ... {text[-half:]}"
    return text.replace("\n", "\\n")
