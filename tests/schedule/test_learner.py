import itertools
from collections import Counter

import numpy as np
import pytest

from milepost.algorithms import Algorithm
from milepost.config import AlgorithmConfig
from milepost.observe.metrics import step_metrics, step_warnings
from milepost.schedule import learner
from milepost.schedule.learner import Learner
from milepost.schedule.ledger import Batch
from milepost.trace import Episode, Example, Group, Score, Span, Trace, Usage
from milepost.trainers import memory
from tests.support.models import make_trainer, sampled_span

NAMES = itertools.count()


def group(*replies):
    """Each reply is (reward, the token count of each of its branches)."""
    root = Span(np.int32([5, 6, 7]))
    episodes = []
    for reward, lengths in replies:
        trace = Trace(tuple(sampled_span([9] * length, root) for length in lengths))
        episodes.append(
            Episode(str(next(NAMES)), Example("", []), trace, "", "stop", Score(reward), Usage(3))
        )
    return Group(str(next(NAMES)), tuple(episodes))


def measure(version, groups, lesson):
    return step_metrics(version, Batch(groups, 0, 0, Counter(), []), lesson)


def learn(tiny, groups, correction="truncate", **settings):
    config = AlgorithmConfig(scale_advantages=False, correction=correction)
    lesson = Learner(make_trainer(tiny, **settings), Algorithm(config, 8), 1).learn(groups)
    return lesson, measure(0, groups, lesson)


def use_loss(monkeypatch, per_token):
    def loss(config, scores, inputs):
        return {
            "loss": (
                per_token(inputs["advantages"]) * (scores.logprobs - scores.logprobs.detach()).exp()
            ).sum()
        }

    monkeypatch.setattr(learner, "policy_loss", loss)


def test_the_loss_is_a_mean_over_tokens_however_the_batch_is_cut(tiny, monkeypatch):
    use_loss(monkeypatch, lambda advantages: 4.0 * (advantages > 0))
    groups = [group((1.0, [1]), (0.0, [3])), group((None, [2]), (None, [2]))]
    whole, cut = (learn(tiny, groups, tokens_per_microbatch=budget)[1] for budget in (100, 4))
    assert cut["train/computed_tokens"] > whole["train/computed_tokens"]
    assert whole["loss"] == cut["loss"] == 1.0
    assert whole["grad_norm"] == pytest.approx(cut["grad_norm"], rel=1e-6)


def test_unscored_tokens_leave_the_denominator_but_not_the_throughput(tiny, monkeypatch):
    use_loss(monkeypatch, lambda advantages: 1.0)
    _, metrics = learn(tiny, [group((1.0, [2]), (None, [6]))])
    assert (metrics["loss"], metrics["reply/tokens"]) == (1.0, 8)


@pytest.mark.parametrize("order", [1, -1])
def test_credit_goes_by_group_and_episode_and_not_by_row(tiny, monkeypatch, order):
    seen = []
    use_loss(monkeypatch, lambda advantages: seen.extend(advantages.tolist()) or 1.0)
    groups = [group(*[(1.0, [1, 1, 1]), (0.0, [1])][::order]), group((5.0, [1]), (5.0, [1]))]
    learn(tiny, groups[::order])
    assert seen == [*[0.5, 0.5, 0.5, -0.5][::order], 0.0, 0.0]


def test_the_gap_leaves_out_tokens_that_saw_older_weights_and_the_drift_keeps_them(tiny):
    groups = [group((1.0, [3]), (0.0, [3]))]
    lesson, _ = learn(tiny, groups)
    trained = lesson.shares[0].backward.scores.logprobs.view(2, 3).numpy()
    for episode, logprobs in zip(groups[0].episodes, trained, strict=True):
        ((_, sampled),) = episode.trace.sampled_spans()
        sampled.logprobs[:], sampled.context_versions[:] = logprobs - [3, 0, 0], [4, 5, 5]
    metrics = measure(5, groups, lesson)
    assert (metrics["logprob_gap/max"], metrics["logprob_gap/tokens"]) == (0.0, 4)
    assert metrics["logprob_drift/mean"] == pytest.approx(1.0)
    assert measure(6, groups, lesson)["logprob_gap/max"] is None


def test_tokens_that_the_correction_masks_leave_the_denominator(tiny):
    groups = [group((1.0, [2]), (0.0, [6]))]
    lesson, nothing = learn(tiny, groups, correction="mask")  # Each was recorded as certain, and is not.
    assert (nothing["loss"], nothing["grad_norm"], nothing["train/loss_tokens"]) == (0.0, 0.0, 0)
    assert len(list(step_warnings(Batch(groups, 0, 0, Counter(), []), lesson, nothing, exact=False))) == 1

    ((_, sampled),) = groups[0].episodes[0].trace.sampled_spans()
    sampled.logprobs[:] = lesson.shares[0].backward.scores.logprobs[:2].numpy()
    _, metrics = learn(tiny, groups, correction="mask")
    assert (metrics["loss"], metrics["train/loss_tokens"], metrics["reply/tokens"]) == (-0.5, 2, 8)
    assert metrics["correction/beyond_limit"] == 6 / 8


def watched_trainer(tiny, passes, **settings):
    """It notes each pass: how many traces it took, and whether it went backward."""
    trainer = make_trainer(tiny, **settings)
    forward, forward_backward = trainer.forward, trainer.forward_backward

    def noted_forward(traces, **options):
        passes.append((len(traces), "forward"))
        return forward(traces, **options)

    def noted_forward_backward(traces, *arguments, has_gradient=True):
        passes.append((len(traces), has_gradient))
        return forward_backward(traces, *arguments, has_gradient=has_gradient)

    trainer.forward, trainer.forward_backward = noted_forward, noted_forward_backward
    return trainer


@pytest.mark.parametrize(
    ("settings", "is_spared"),
    [
        ({}, True),
        ({"name": "gspo"}, True),
        ({"name": "cispo"}, True),
        ({"entropy_coef": 0.1}, False),
        ({"kl_coef": 0.1}, False),
    ],
    ids=str,
)
def test_a_group_with_no_gradient_is_spared_its_backward_pass_and_nothing_else(
    tiny_mixture, monkeypatch, settings, is_spared
):
    groups = [group(*[(0.1, [5])] * 3), group((1.0, [2]), (0.5, [4, 1]), (0.0, [3]), (0.5, [2]))]

    def step(passes):
        trainer = watched_trainer(tiny_mixture, passes, keep_reference=True)
        metrics = measure(
            0, groups, Learner(trainer, Algorithm(AlgorithmConfig(**settings), 8), 1).learn(groups)
        )
        return {
            name: value for name, value in metrics.items() if not name.startswith(("train/comp", "routing/"))
        }

    spared = step(passes := [])
    assert [own for own in passes if "forward" not in own] == (
        [(4, True), (3, False)] if is_spared else [(7, True)]
    )
    monkeypatch.setattr(learner, "learns_only_from_advantages", lambda *_: False)
    assert spared == pytest.approx(step([]), rel=1e-5, abs=1e-7)


@pytest.mark.parametrize(("is_exact", "version", "forwards"), [(True, 0, 0), (True, 1, 1), (False, 0, 1)])
def test_a_later_update_is_scored_ahead_only_if_its_start_is_not_known(tiny, is_exact, version, forwards):
    groups, passes = [group((1.0, [2]), (0.0, [3])) for _ in range(2)], []
    trainer, algorithm = watched_trainer(tiny, passes), Algorithm(AlgorithmConfig(), 8)
    Learner(trainer, algorithm, 2, is_exact=is_exact).learn(groups, version=version)
    assert passes == [(2, "forward")] * forwards + [(2, True)] * 2


def test_a_prompt_over_the_budget_is_computed_once_unless_the_budget_was_set(tiny, monkeypatch):
    monkeypatch.setitem(memory._AMPLE_TOKENS, "cpu", 2)
    groups = [group((1.0, [1]), (0.0, [2]))]
    stretched, cut = learn(tiny, groups)[1], learn(tiny, groups, tokens_per_microbatch=2)[1]
    assert (stretched["train/computed_tokens"], cut["train/computed_tokens"]) == (4, 3 + 4)
    assert stretched["grad_norm"] == pytest.approx(cut["grad_norm"], rel=1e-5)
