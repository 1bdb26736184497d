import asyncio
import itertools

import numpy as np
import pytest

from milepost.config import EvalConfig
from milepost.evaluation import measure_sets
from tests.evaluation.stand_ins import giving, group, hang, play


def rows(sets, version=None, **settings):
    config = EvalConfig(data="held.jsonl", temperature=1.0, **settings)
    return [result.row() for result in play(measure_sets(sets, config, version=version))]


def row(*groups, **settings):
    return rows({"held": giving(*groups)}, **settings)[0]


@pytest.mark.parametrize(("samples", "sizes"), [(1, [1]), (4, [1, 2, 4]), (6, [1, 2, 4, 6])])
def test_the_numbers_equal_those_from_counting_every_subset(samples, sizes):
    drawn = np.random.default_rng(0).choice([0.0, 0.2, 0.5, 0.9, None], (40, samples)).tolist()
    scored = [[reward for reward in rewards if reward is not None] for rewards in drawn]
    per_prompt = {"reward": [np.mean(rewards) for rewards in scored if rewards]}
    for k in sizes:
        subsets = [list(itertools.combinations(rewards, k)) for rewards in scored]
        per_prompt[f"pass@{k}"] = [np.mean([max(one) >= 0.5 for one in each]) for each in subsets if each]
    n = sum(map(len, scored))
    expected = {"name": "held", "n": n, "unscored": 40 * samples - n, "truncated": 0}
    expected["prompts"] = sum(map(bool, scored))
    for name, values in per_prompt.items():
        expected |= {name: np.mean(values), f"{name}_stderr": np.std(values, ddof=1) / len(values) ** 0.5}

    groups = [group(*rewards) for rewards in drawn]
    assert row(*groups, samples_per_prompt=samples, pass_reward=0.5) == pytest.approx(expected)


def test_what_cannot_be_estimated_is_null_and_a_failure_is_not_a_miss():
    assert row(group(1.0, "broke"), group("broke", None, finish="length"), samples_per_prompt=2) == {
        "name": "held",
        "reward": 1.0,
        "reward_stderr": None,
        "n": 1,
        "unscored": 3,
        "prompts": 1,
        "truncated": 0.5,
        "pass@1": 1.0,
        "pass@1_stderr": None,
        "pass@2": None,
        "pass@2_stderr": None,
    }


@pytest.mark.parametrize(("reward", "reason"), [("KeyError: 'x'", "KeyError: 'x'"), (None, "returned None")])
def test_a_set_with_no_scored_episode_is_skipped_with_the_rewards_failure(reward, reason):
    assert reason in row(group(None), group(reward))["skipped"]


@pytest.mark.parametrize(
    ("versions", "context_versions", "other"), [([2, 3], [2, 2], 3), ([1, 2], [1, 1], 1), ([2, 2], [2, 1], 1)]
)
def test_one_token_of_other_weights_skips_the_set(versions, context_versions, other):
    mixed = group(1.0, versions=versions, context_versions=context_versions)
    assert f"weights of step {other}" in row(group(1.0, versions=[2]), mixed, version=2)["skipped"]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RuntimeError("no engine"), "RuntimeError: no engine"),
        (TimeoutError(), "TimeoutError"),
        (asyncio.CancelledError(), "CancelledError"),
        (ExceptionGroup("tasks", [ValueError("inner")]), "ValueError: inner"),
    ],
)
def test_one_set_failing_keeps_the_others(error, reason):
    async def fail():
        raise error

    before, failed, after = rows({"a": giving(group(1.0)), "b": fail, "c": giving(group(0.0))})
    assert failed == {"name": "b", "skipped": f"Rolling out failed: {reason}"}
    assert (before["reward"], after["reward"]) == (1, 0)


def test_a_timeout_cleans_up_the_set_and_keeps_those_that_had_ended():
    cleaned = []

    async def hang_then_clean():
        try:
            await hang()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    ended, hung, late = rows({"a": giving(group(1.0)), "b": hang_then_clean, "c": hang}, timeout_s=0.3)
    assert ended["reward"] == 1
    assert "timed out" in hung["skipped"]
    assert "eval.timeout_s (0.3 s)" in hung["skipped"]
    assert "did not start" in late["skipped"]
    assert cleaned
