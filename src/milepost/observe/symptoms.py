"""What commonly goes wrong in a run, as its metrics show it, and the setting to change.

A mean with nothing to measure is NaN. Every comparison with that is false, so it shows no symptom.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from milepost.config import Config
from milepost.observe.traits import Traits
from milepost.trace import all_equal

Row = Mapping[str, Any]
WINDOW_STEPS = 5

_TRUNCATED_SHARE, _NEARLY_ALL, _STEPS_TO_LEARN_BREVITY = 0.5, 0.9, 15
_FLAT_SHARE, _LEAST_COMPARED = 0.95, 8
_FAILED_SHARE = 0.1
_COLLAPSED_NATS, _COLLAPSED_SHARE = 0.03, 0.1
_NOTICEABLE_GAP, _GAP_GROWTH, _WIDE_GAP = 0.05, 2, 0.25
_BOTTLENECK_SHARE, _NOTICEABLE_STEP_S = 0.85, 0.5
_REUSED_SHARE, _WORTH_REUSING = 0.5, 0.4
_LIMITS = {
    "length": "rollout.max_new_tokens",
    "context": "rollout.max_context_tokens",
    "tokens": "task.max_episode_tokens",
    "turns": "task.max_turns",
    "time": "task.episode_timeout_s",
}


class Window(NamedTuple):
    rows: Sequence[Row]

    def values(self, name: str) -> list[float]:
        return [row[name] for row in self.rows if row.get(name) is not None]

    def mean(self, name: str) -> float:
        """Of a whole window only, since one step is too noisy to judge by."""
        values = self.values(name)
        return fmean(values) if values and len(self.rows) == WINDOW_STEPS else math.nan


class Case(NamedTuple):
    config: Config
    traits: Traits
    first: Window
    latest: Window


def _truncated(case: Case) -> str | None:
    latest = case.latest
    if not (share := latest.mean("reply/truncated")) > _TRUNCATED_SHARE:
        return None
    # While some replies finish, a young run may yet learn from them to be brief.
    if share < _NEARLY_ALL and latest.rows[-1]["step"] < _STEPS_TO_LEARN_BREVITY:
        return None
    limit = max(_LIMITS, key=lambda name: latest.mean(f"episode/limit/{name}"))
    remedy = (
        _LIMITS[limit] if latest.mean(f"episode/limit/{limit}") else "the max_tokens that the agent asks for"
    )
    return (
        f"Most replies are truncated: {share:.0%} were cut off before the model had finished. Raise {remedy}."
    )


def _equal_rewards(case: Case) -> str | None:
    """It waits for no whole window, since a reward that is broken from the start shows in the first step."""
    scored = Window([row for row in case.latest.rows if row["reward/mean"] is not None])
    if case.config.distill or not scored.rows:
        return None
    count, check = sum(scored.values("reward/scored")), "Check task.reward against the episodes in samples/."
    if case.config.algorithm.recipe.advantage not in ("grpo", "rloo"):  # It may compare across groups.
        means, spread = scored.values("reward/mean"), max(scored.values("reward/std"))
        is_flat = count >= _LEAST_COMPARED and all_equal([*means, means[0] + spread])
        return f"All rewards are equal, so there is nothing to learn. {check}" if is_flat else None
    if (share := fmean(scored.values("reward/flat_groups"))) < _FLAT_SHARE:
        return None
    cause = "the prompts are too easy or too hard: change data.path, or raise"
    if sum(scored.values("reward/unscored")) >= count:
        cause = "it leaves too few episodes with a score to compare: raise"
    return (
        f"All rewards are equal in {share:.0%} of the groups, which leaves nothing to learn from them. "
        f"{check} If it is right, {cause} rollout.samples_per_prompt."
    )


def _failing_rewards(case: Case) -> str | None:
    latest = case.latest
    share = latest.mean("reward/failed") / (latest.mean("reward/scored") + latest.mean("reward/unscored"))
    if not share >= _FAILED_SHARE:
        return None
    code = (
        "task.agent or task.reward"
        if any(t.has_sessions for t in case.config.training_tasks)
        else "task.reward"
    )
    return (
        f"Rewards are failing: {share:.0%} of the episodes got no score, which may bias the rest. Each one's "
        f"failure is in samples/. Mend {code}, or for timeouts raise task.reward_timeout_s."
    )


def _collapsing_entropy(case: Case) -> str | None:
    before, now = (window.mean("entropy") for window in (case.first, case.latest))
    if not (now < _COLLAPSED_NATS and now < _COLLAPSED_SHARE * before):
        return None
    return (
        f"Entropy is collapsing: it has fallen from {before:.2g} to {now:.2g}, so the model has almost "
        "stopped exploring. Unless the task is solved, lower train.lr, or raise algorithm.entropy_coef."
    )


def _growing_gap(case: Case) -> str | None:
    """It goes by the drift, which counts the stale tokens that the gap leaves out."""
    before, now = (window.mean("logprob_drift/mean") for window in (case.first, case.latest))
    has_grown = now > _NOTICEABLE_GAP and now > _GAP_GROWTH * before
    if not (has_grown or now > _WIDE_GAP):
        return None
    causes = {
        "lower schedule.max_staleness": case.config.schedule.max_staleness,
        "lower train.updates_per_step": case.config.train.updates_per_step > 1,
        "remove rollout.precision": case.config.rollout.precision,
        "set model.exact_logprobs to true": not case.config.model.exact_logprobs,
    }
    remedies = _either("Lower train.lr", causes)
    trend = f"growing, from {before:.2g}" if has_grown else "wide"
    return (
        f"The log-probability gap is {trend}: sampled and trained tokens differ by {now:.2g} on average, "
        f"so training is off-policy. {remedies}."
    )


def _slow_rollout(case: Case) -> str | None:
    latest = case.latest
    if not (share := _share_of_time(latest, "time/rollout")) > _BOTTLENECK_SHARE:
        return None
    overlap = "schedule.max_staleness" + " in place of rollout.take_turns" * case.config.rollout.take_turns
    remedies = {
        "sampling": f"Most of an episode is sampling. Raise {overlap}{_more_engines(case)}.",
        "tools": f"Most of an episode is waiting for its agent's tools. Raise {overlap}.",
        "reward": f"Most of an episode is waiting for its reward. Raise task.reward_workers, or {overlap}.",
    }
    remedy = remedies[max(remedies, key=lambda kind: latest.mean(f"time/episode_{kind}"))]
    return f"Rollout is the bottleneck: the trainer waits for episodes {share:.0%} of the time. {remedy}"


def _more_engines(case: Case) -> str:
    if case.config.sglang.urls:
        return ", or add servers to sglang.urls"
    return "" if case.traits.shares_its_process else ", or rollout.engines"


def _slow_training(case: Case) -> str | None:
    latest = case.latest
    share, idle = _share_of_time(latest, "time/train"), latest.mean("time/rollout_idle_share")
    # With staleness, the trainer is always at work in a well-balanced run too.
    if not (share > _BOTTLENECK_SHARE and idle > (0.5 if case.config.schedule.max_staleness else 0)):
        return None
    savings = {
        'set train.optimizer_state to "device"': case.config.train.optimizer_state != "device",
        "remove train.recompute_activations": case.config.train.recompute_activations,
        "raise train.tokens_per_microbatch": case.config.train.tokens_per_microbatch,
        "set train.share_prefixes to true": not case.config.train.share_prefixes,
    }
    remedies = _either("Raise train.ranks", savings)
    if case.traits.shares_its_process:
        remedies = _either("Train fewer [adapters] at once", savings)
    return f"Training is the bottleneck: the engines are idle {idle:.0%} of the time. {remedies}."


def _cold_cache(case: Case) -> str | None:
    hits, reusable = case.latest.mean("cache/hit_rate"), case.latest.mean("cache/reusable")
    if not (reusable > _WORTH_REUSING and hits < _REUSED_SHARE * reusable):
        return None
    return (
        f"The cache hit rate is low: {hits:.0%} of prompt tokens came from the cache, and {reusable:.0%} "
        f"could have. {_warming(case)}."
    )


def _warming(case: Case) -> str:
    rollout = case.config.rollout
    if not case.traits.has_prefix_cache:
        return 'On transformers\' modules nothing is kept between turns. Set rollout.backend to "sglang"'
    if rollout.backend == "sglang":
        return "See that sglang.args leave the radix cache on, and give it more memory"
    spans_updates = case.latest.mean("episode/spanning_updates") > 0
    causes = {
        "raise rollout.max_running_requests": rollout.max_running_requests < rollout.samples_per_prompt,
        'set rollout.kv_on_update to "keep"': spans_updates and rollout.kv_on_update != "keep",
    }
    return _either("Raise rollout.kv_cache_tokens", causes)


def _either(remedy: str, others: Mapping[str, object]) -> str:
    """With those of the `others` that apply."""
    return ", or ".join([remedy, *filter(others.get, others)])


def _share_of_time(window: Window, part: str) -> float:
    step_s = window.mean("time/step")
    return window.mean(part) / step_s if step_s >= _NOTICEABLE_STEP_S else math.nan


SYMPTOMS: dict[str, Callable[[Case], str | None]] = {
    "truncated": _truncated,
    "equal_rewards": _equal_rewards,
    "failing_rewards": _failing_rewards,
    "collapsing_entropy": _collapsing_entropy,
    "growing_gap": _growing_gap,
    "slow_rollout": _slow_rollout,
    "slow_training": _slow_training,
    "cold_cache": _cold_cache,
}
