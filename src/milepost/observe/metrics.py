"""A step's line in `metrics.jsonl`, and the warnings that it calls for."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from statistics import fmean, pstdev
from typing import get_args

import numpy as np

from milepost.schedule.learner import Lesson
from milepost.schedule.ledger import Batch
from milepost.schedule.stopwatch import REWARD, SAMPLING, TOOLS
from milepost.trace import Episode, Floats, Group, Limit, Score, Usage, all_equal
from milepost.trainers import Update
from milepost.trainers.routing import total_of

Metrics = dict[str, float | int | None]
_OF_ROLLOUT = ("reward/", "correction/", "logprob_drift/", "staleness/", "queue/", "buffer/", "cache/")


def step_metrics(version: int, batch: Batch, lesson: Lesson) -> Metrics:
    """`version` is that of the weights which the trainer held when the step began."""
    return batch_metrics(version, batch, training_metrics(version, lesson)) | _rollout(batch.groups)


def batch_metrics(version: int, batch: Batch, of_training: Metrics) -> Metrics:
    """Of any kind of model."""
    return {**_rewards(batch), **_datasets(batch), **of_training, **_schedule(version, batch)}


def training_metrics(version: int, lesson: Lesson) -> Metrics:
    return {**_training(lesson), **_critic(lesson), **_exactness(version, lesson), **_routing(lesson)}


def episode_times(groups: Sequence[Group]) -> Metrics:
    """The seconds that an episode spent on each thing, on average."""
    episodes = [group.stretches.get(episode.id, ()) for group in groups for episode in group.episodes]
    seconds = dict.fromkeys((SAMPLING, TOOLS, REWARD), 0.0)
    for stretch in chain.from_iterable(episodes):
        seconds[stretch.kind] += stretch.ended - stretch.began
    return {f"time/episode_{kind}": total / len(episodes) for kind, total in seconds.items()}


def without_rollout(metrics: Metrics) -> Metrics:
    """A supervised step has the same keys, and nothing to measure for these."""
    return metrics | {name: None for name in metrics if name.startswith(_OF_ROLLOUT)}


def step_warnings(batch: Batch, lesson: Lesson, metrics: Metrics, exact: bool) -> Iterator[str]:
    yield from failure_warnings(batch.scores)
    if not lesson.shares:
        yield "no episode was scored, so nothing was trained."
    elif not metrics["train/loss_tokens"]:
        yield "the off-policy correction masked every token. Lower schedule.max_staleness or train.lr."
    yield from training_warnings(metrics, exact)


def failure_warnings(scores: Sequence[Score]) -> Iterator[str]:
    if failures := [score.failure for score in scores if score.failure]:
        cause = failures[0].strip().splitlines()[-1]
        yield f"{len(failures)} of {len(scores)} episodes failed, and are left unscored. First: {cause}"


def training_warnings(metrics: Metrics, exact: bool) -> Iterator[str]:
    if metrics["train/skipped_updates"]:
        yield "the gradient was not finite, so its update was skipped."
    if exact and metrics["logprob_gap/max"]:
        yield (
            f"sampled and trained log-probabilities differ by up to {metrics['logprob_gap/max']:.3g}, "
            "though they should be equal. Please report this, with the model and the hardware."
        )


def _rewards(batch: Batch) -> Metrics:
    scores = [episode.score for group in batch.groups for episode in group.episodes]
    rewards = [score.reward for score in scores if score.reward is not None]
    names = sorted({name for score in scores for name in score.parts})
    return {
        "reward/mean": _mean(rewards),
        "reward/mean_unfiltered": _mean(score.reward for score in batch.scores if score.reward is not None),
        "reward/std": pstdev(rewards) if rewards else None,
        "reward/scored": sum(score.reward is not None for score in batch.scores),
        "reward/unscored": sum(score.reward is None for score in batch.scores),
        "reward/failed": sum(score.failure is not None for score in batch.scores),
        "reward/flat_groups": fmean(group.is_flat for group in batch.groups),
        **{f"reward/part/{name}": _mean(s.parts[name] for s in scores if name in s.parts) for name in names},
    }


def _datasets(batch: Batch) -> Metrics:
    metrics: Metrics = {}
    for name in sorted({group.dataset for group in batch.groups} - {""}):
        groups = [group for group in batch.groups if group.dataset == name]
        metrics[f"dataset/{name}/groups"] = len(groups)
        metrics[f"dataset/{name}/reward"] = _mean(reward for group in groups for reward in group.rewards)
    return metrics


def _training(lesson: Lesson) -> Metrics:
    backwards, updates = (
        [share.backward for share in lesson.shares],
        [share.update for share in lesson.shares],
    )
    tokens = sum(len(backward.scores.logprobs) for backward in backwards)
    names = dict.fromkeys(name for backward in backwards for name in backward.sums)
    loss_tokens = sum(share.tokens for share in lesson.shares)
    # What describes the correction counts the tokens that it masked, too.
    counts = {name: tokens if name.startswith("correction/") else max(loss_tokens, 1) for name in names}
    return {
        "loss": 0.0,
        **{name: sum(backward.sums[name] for backward in backwards) / counts[name] for name in names},
        "entropy": sum(backward.scores.entropies.sum().item() for backward in backwards) / tokens
        if tokens
        else None,
        **update_metrics(updates),
        "train/skipped_updates": sum(share.has_skipped for share in lesson.shares),
        "train/loss_tokens": loss_tokens,
        "train/computed_tokens": sum(backward.rows for backward in backwards),
    }


def update_metrics(updates: Sequence[Update]) -> Metrics:
    return {"grad_norm": _mean(u.grad_norm for u in updates), "lr": updates[-1].lr if updates else None}


def _critic(lesson: Lesson) -> Metrics:
    if not (fits := [share.fit for share in lesson.shares if share.fit]):
        return {}
    values, returns = np.concatenate([f.values for f in fits]), np.concatenate([f.returns for f in fits])
    errors, varies = returns - values, not all_equal([returns.min(), returns.max()])
    return {
        "critic/value": float(values.mean()),
        "critic/loss": float(np.square(errors).mean() / 2),
        "critic/explained_variance": float(1 - errors.var() / returns.var()) if varies else None,
        "critic/grad_norm": fmean(fit.update.grad_norm for fit in fits),
    }


def _exactness(version: int, lesson: Lesson) -> Metrics:
    drift, gap = np.empty(0, np.float32), np.empty(0, np.float32)
    for share in lesson.shares:
        records = [sampled for trace in share.traces for _, sampled in trace.sampled_spans()]
        differences = abs(
            share.backward.scores.logprobs.numpy() - np.concatenate([r.logprobs for r in records])
        )
        drift = np.concatenate([drift, differences])
        if share is lesson.shares[0]:  # The later ones met weights that no engine has seen.
            oldest = [versions for trace in share.traces for versions in trace.oldest_versions()]
            gap = differences[np.concatenate(oldest) == version]
    return gap_metrics(gap, drift)


def gap_metrics(gap: Floats, drift: Floats) -> Metrics:
    return {
        "logprob_gap/max": float(gap.max()) if len(gap) else None,
        "logprob_gap/mean": float(gap.mean()) if len(gap) else None,
        "logprob_gap/tokens": len(gap),
        "logprob_drift/mean": float(drift.mean()) if len(drift) else None,
    }


def _routing(lesson: Lesson) -> Metrics:
    if not (counts := total_of(share.backward.routing for share in lesson.shares)):
        return {}
    loads = counts.loads.double()
    busiest = loads.amax(1) / loads.mean(1)
    return {
        "routing/disagreement": int(counts.overruled) / int(counts.replayed) if counts.replayed else None,
        "routing/load_max": busiest.max().item(),
        "routing/load_mean": busiest.mean().item(),
        "routing/idle_experts": (loads == 0).double().mean().item(),
    }


def _schedule(version: int, batch: Batch) -> Metrics:
    staleness = [version - group.version for group in batch.groups]
    return {
        "staleness/max": max(staleness),
        "staleness/mean": fmean(staleness),
        "queue/finished": batch.held,
        "queue/running": batch.running,
        "buffer/discarded": batch.verdicts["discard"],
        "buffer/retried": batch.verdicts["retry"],
        "buffer/stale": batch.verdicts["stale"],
    }


def _rollout(groups: Sequence[Group]) -> Metrics:
    episodes = [episode for group in groups for episode in group.episodes]
    lengths = [episode.trace.sampled_tokens for episode in episodes]
    usage = sum((episode.usage for episode in episodes), Usage())
    turns = [turn for episode in episodes for turn in episode.turns]
    return {
        "reply/tokens": sum(lengths),
        "reply/tokens_mean": fmean(lengths),
        "reply/truncated": fmean(episode.is_truncated for episode in episodes),
        "episode/turns_mean": len(turns) / len(episodes),
        "episode/branches_mean": fmean(len(episode.trace.leaves) for episode in episodes),
        "episode/spanning_updates": fmean(map(_spans_an_update, episodes)),
        "episode/rerendered_turns": sum(turn.rerendered for turn in turns),
        "episode/malformed_calls": sum(turn.malformed_call for turn in turns),
        **{f"episode/limit/{name}": fmean(e.limit == name for e in episodes) for name in get_args(Limit)},
        "cache/hit_rate": usage.cached_tokens / usage.prompt_tokens if usage.prompt_tokens else None,
        "cache/reusable": 1 - sum(map(_new_tokens, groups)) / usage.prompt_tokens
        if usage.prompt_tokens
        else None,
        "cache/preemptions": usage.preemptions,
    }


def _new_tokens(group: Group) -> int:
    """Those given to the model that an engine must compute even if it forgets nothing of the group."""
    given = [span for episode in group.episodes for span in episode.trace.spans() if not span.sampled]
    openings = {(span.tokens.tobytes(), span.images): len(span.tokens) for span in given if not span.parent}
    return sum(openings.values()) + sum(len(span.tokens) for span in given if span.parent)


def _spans_an_update(episode: Episode) -> bool:
    records = [record for _, record in episode.trace.sampled_spans()]
    return len({int(record.versions[end]) for record in records for end in (0, -1)}) > 1


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None
