"""Each algorithm against its paper's objective, written out one episode and one token at a time."""

import math
import statistics
from dataclasses import replace
from operator import itemgetter

import numpy as np
import pytest
import torch

from milepost import InputError
from milepost.algorithms import Algorithm, policy_loss
from milepost.algorithms.losses import value_loss
from milepost.config import AlgorithmConfig, load_config
from milepost.models import TokenScores
from milepost.trace import Episode, Example, Group, Score, Span, Trace, Turn
from tests.support.models import sampled_span

LIMIT, GROUPS, SIZE, BETA, GAMMA, LAMBDA = 10, 3, 4, 0.3, 0.9, 0.8
PPO = {"name": "ppo", "kl_coef": BETA, "discount": GAMMA, "gae_lambda": LAMBDA}


class Reply:
    def __init__(self, rng, name, moved_by):
        length = int(rng.integers(1, LIMIT + 1))
        self.reward, self.old = float(rng.normal()), -torch.tensor(rng.uniform(1, 3, length)).float()
        self.reference = self.old + torch.tensor(rng.normal(0, 0.3, length)).float()
        self.now = (self.old + torch.tensor(rng.normal(0, moved_by, length)).float()).requires_grad_()
        self.entropies = torch.tensor(rng.uniform(0, 2, length)).float().requires_grad_()
        self.values = rng.normal(0, 1, length)
        span = sampled_span([9] * length, Span(np.int32([5])))
        span.sampled.logprobs[:] = self.old.numpy()
        self.episode = Episode(name, Example("", []), Trace((span,)), "", "stop", Score(self.reward))

    def __len__(self):
        return len(self.old)

    @property
    def ratios(self):
        return (self.now - self.old).exp()


def clipped(ratio, advantage, low, high):
    return torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def standard_scores(groups, reward=lambda reply: reply.reward):
    for group in groups:
        rewards = list(map(reward, group))
        for reply, own in zip(group, rewards, strict=True):
            yield reply, (own - statistics.mean(rewards)) / statistics.stdev(rewards)


def tokens_in(groups):
    return sum(len(reply) for group in groups for reply in group)


def grpo(groups):
    """Shao et al. (2024), with the KL term in the loss."""
    total = 0
    for reply, advantage in standard_scores(groups):
        q = (reply.reference - reply.now).exp()
        total += (clipped(reply.ratios, advantage, 0.2, 0.2) - BETA * (q - q.log() - 1)).mean()
    return total / (GROUPS * SIZE)


def dapo(groups):
    """Yu et al. (2025), with a cache of 2 tokens."""
    shaped = standard_scores(groups, lambda reply: reply.reward + min(0, (LIMIT - 2 - len(reply)) / 2))
    return sum(clipped(reply.ratios, advantage, 0.2, 0.28).sum() for reply, advantage in shaped) / tokens_in(
        groups
    )


def dr_grpo(groups):
    """Liu et al. (2025)."""
    total = 0
    for group in groups:
        for reply in group:
            advantage = reply.reward - statistics.mean(other.reward for other in group)
            total += clipped(reply.ratios, advantage, 0.2, 0.2).sum() / LIMIT
    return total / (GROUPS * SIZE)


def rloo(groups):
    """Ahmadian et al. (2024), over a constant. On policy, a ratio has the gradient of its log-probability."""
    total = 0
    for group in groups:
        rewards = [reply.reward - BETA * (reply.old - reply.reference).sum() for reply in group]
        for n, reply in enumerate(group):
            total += (rewards[n] - sum(rewards[:n] + rewards[n + 1 :]) / (SIZE - 1)) * reply.ratios.sum()
    return total / (GROUPS * SIZE * LIMIT)


def reinforce_plus_plus(groups):
    """Hu et al. (2025)."""
    tokens = [(reply, t) for group in groups for reply in group for t in range(len(reply))]
    returns = [reply.reward - BETA * float((reply.old - reply.reference)[t:].sum()) for reply, t in tokens]
    mean, spread = statistics.mean(returns), statistics.stdev(returns)
    pairs = zip(tokens, returns, strict=True)
    return sum(clipped(reply.ratios[t], (own - mean) / spread, 0.2, 0.2) for (reply, t), own in pairs) / len(
        tokens
    )


def generalised_advantage(reply, t):
    """Schulman et al. (2016), with Ziegler et al.'s (2019) KL term in each token's reward."""
    rewards, values = (-BETA * (reply.old - reply.reference)).tolist(), [*reply.values, 0]
    rewards[-1] += reply.reward
    return sum(
        (GAMMA * LAMBDA) ** (k - t) * (rewards[k] + GAMMA * values[k + 1] - values[k])
        for k in range(t, len(reply))
    )


def ppo(groups):
    """Schulman et al. (2017), with advantages whitened over the batch."""
    tokens = [(reply, t) for group in groups for reply in group for t in range(len(reply))]
    advantages = [generalised_advantage(*token) for token in tokens]
    mean, spread = statistics.mean(advantages), statistics.stdev(advantages)
    pairs = zip(tokens, advantages, strict=True)
    total = sum(clipped(reply.ratios[t], (own - mean) / spread, 0.2, 0.2) for (reply, t), own in pairs)
    return total / len(tokens)


def gspo(groups):
    """Zheng et al. (2025)."""
    total = 0
    for reply, advantage in standard_scores(groups):
        total += clipped((reply.now.sum() - reply.old.sum()).exp() ** (1 / len(reply)), advantage, 3e-4, 4e-4)
    return total / (GROUPS * SIZE)


def cispo(groups):
    """MiniMax (2025)."""
    terms = (reply.ratios.clamp(max=5).detach() * own * reply.now for reply, own in standard_scores(groups))
    return sum(term.sum() for term in terms) / tokens_in(groups)


def with_k2_and_entropy(groups):
    total = 0
    for reply, advantage in standard_scores(groups):
        extras = 0.1 * reply.entropies - BETA * (reply.now - reply.reference) ** 2 / 2
        total += (clipped(reply.ratios, advantage, 0.2, 0.28) + extras).sum()
    return total / tokens_in(groups)


def own_gspo(tokens):
    ratio = (tokens.logprobs - tokens.start_logprobs).mean().exp()
    return -clipped(ratio, tokens.advantages, 3e-4, 4e-4)


def own_entropy(tokens):
    ratios = (tokens.logprobs - tokens.start_logprobs).exp()
    return -clipped(ratios, tokens.advantages, 0.2, 0.28) - 0.1 * tokens.entropies


def own_baseline(groups):
    return [np.array(group.rewards) - np.mean(group.rewards) for group in groups]


def loss_in_pieces(config, groups, rng):
    """As a trainer computes it, in micro-batches that cut through episodes."""
    algorithm, replies = Algorithm(config, LIMIT), [reply for group in groups for reply in group]
    episodes = [reply.episode for reply in replies]
    now = TokenScores(torch.cat([r.now for r in replies]), torch.cat([r.entropies for r in replies]))
    known = {"start_logprobs": torch.cat([reply.old for reply in replies])}
    if config.kl_coef:
        known["reference_logprobs"] = torch.cat([reply.reference for reply in replies])
    credit = algorithm.credit(
        [Group("", tuple(reply.episode for reply in group)) for group in groups],
        algorithm.kl_costs(episodes, known),
        {reply.episode.id: reply.values for reply in replies},
    )
    inputs = algorithm.inputs(episodes, credit, known, lambda: now.each(torch.detach), True)
    sums = [
        policy_loss(config, now.each(itemgetter(rows)), {name: x[rows] for name, x in inputs.items()})
        for rows in torch.from_numpy(rng.permutation(len(now.logprobs))).tensor_split(5)
    ]
    return sum(part["loss"] for part in sums) / sum(part["tokens"] for part in sums)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("objective", "moved_by", "settings"),
    [
        (grpo, 0.3, {"average": "sequence", "clip_high": 0.2, "kl_coef": BETA}),
        (dapo, 0.3, {"name": "dapo"}),
        (dr_grpo, 0.3, {"name": "dr_grpo"}),
        (rloo, 0, {"name": "rloo", "kl_coef": BETA}),
        (reinforce_plus_plus, 0.3, {"name": "reinforce++", "kl_coef": BETA}),
        (ppo, 0.3, PPO),
        (gspo, 1e-3, {"name": "gspo"}),
        (gspo, 1e-3, {"loss": "gspo", "average": "sequence"}),
        (cispo, 1.5, {"name": "cispo"}),
        (with_k2_and_entropy, 0.3, {"kl_coef": BETA, "kl_estimator": "k2", "entropy_coef": 0.1}),
        (gspo, 1e-3, {"loss": f"{__file__}:own_gspo", "average": "sequence"}),
        (
            with_k2_and_entropy,
            0.3,
            {"loss": f"{__file__}:own_entropy", "kl_coef": BETA, "kl_estimator": "k2"},
        ),
        (dr_grpo, 0.3, {"name": "dr_grpo", "advantage": f"{__file__}:own_baseline"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_loss_and_gradient_are_the_papers(objective, moved_by, settings, seed):
    rng = np.random.default_rng(seed)
    groups = [[Reply(rng, f"{g}/{n}", moved_by) for n in range(SIZE)] for g in range(GROUPS)]
    leaves = [leaf for group in groups for reply in group for leaf in (reply.now, reply.entropies)]
    ours, theirs = loss_in_pieces(AlgorithmConfig(**settings), groups, rng), -objective(groups)
    gradients = [torch.cat(torch.autograd.grad(x, leaves, materialize_grads=True)) for x in (ours, theirs)]
    assert gradients[1].any()
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(*gradients, atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize(
    ("average", "shares"), [("sequence", [1 / 2, 1 / 4]), ("constant", [1 / 20, 1 / 20])]
)
def test_masked_tokens_and_wholly_masked_episodes_count_in_no_average(average, shares):
    root, sampled = Span(np.int32([5])), [[0, 9, 9], [0, 0], [9]]
    spans = [sampled_span([7] * len(own), root) for own in sampled]
    for span, own in zip(spans, sampled, strict=True):
        span.sampled.logprobs[:] = -np.float32(own)
    episodes = [Episode(str(n), None, Trace((span,)), "", "stop", Score(0.0)) for n, span in enumerate(spans)]
    algorithm, now = Algorithm(AlgorithmConfig(average=average, correction="mask"), LIMIT), torch.zeros(6)
    assert algorithm.needs_start_logprobs(is_first=True)
    credit = algorithm.credit([Group("", tuple(episodes))], {})
    inputs = algorithm.inputs(episodes, credit, {"start_logprobs": now.clone()}, None, False)
    sums = policy_loss(
        algorithm.config, TokenScores(now.requires_grad_(), now), inputs | {"advantages": -torch.ones(6)}
    )
    (gradient,) = torch.autograd.grad(sums["loss"] / sums["tokens"], now)
    assert gradient.tolist() == pytest.approx([shares[0], 0, 0, shares[1], shares[1], 0])


def conversation(reward, *turns):
    """Each turn is the one that it continues, and its tokens. A tool's output comes before each."""
    spans = []
    for number, (earlier, length) in enumerate(turns):
        span = sampled_span([7] * length, Span(np.int32([5, 6]), None if earlier is None else spans[earlier]))
        spans.append(Span(span.tokens, span.parent, span.sampled, number))
    leaves = tuple(span for n, span in enumerate(spans) if n not in [earlier for earlier, _ in turns])
    talk = [Turn([], earlier) for earlier, _ in turns]
    return Episode("e", Example("", []), Trace(leaves[::-1]), "", "stop", Score(reward), turns=talk)


def test_the_critic_regresses_on_each_tokens_lambda_return():
    reply = Reply(np.random.default_rng(1), "e", 0)
    algorithm = Algorithm(AlgorithmConfig(**PPO), LIMIT)
    costs = algorithm.kl_costs(
        [reply.episode], {"start_logprobs": reply.old, "reference_logprobs": reply.reference}
    )
    credit = algorithm.credit([Group("", (reply.episode,))], costs, {"e": reply.values})["e"]
    errors = torch.tensor([generalised_advantage(reply, t) for t in range(len(reply))])
    values = torch.tensor(reply.values, requires_grad=True)
    loss = value_loss(TokenScores(values, values), {"returns": torch.tensor(credit.returns)})["loss"]
    assert len(reply) > 3
    assert loss.item() == pytest.approx(errors.square().sum().item() / 2, rel=1e-5)
    assert torch.autograd.grad(loss, values)[0].tolist() == pytest.approx((-errors).tolist(), rel=1e-5)


def gae_credit(episode, values, **settings):
    algorithm = Algorithm(AlgorithmConfig(name="ppo", scale_advantages=False, **settings), LIMIT)
    return algorithm.credit([Group("", (episode,))], {}, {"e": np.float64(values)})["e"]


def test_tool_output_is_no_step_of_gae():
    episode = conversation(1.0, (None, 1), (0, 1))
    episode = replace(episode, trace=Trace((Span(np.int32([8]), episode.trace.leaves[0]),)))
    assert gae_credit(episode, [0, 0], discount=0.5).returns.tolist() == [0.5, 1]


def test_gae_gives_a_turn_its_own_reward_and_the_mean_value_of_its_branches():
    episode = conversation(0.0, (None, 1), (0, 1), (0, 1))
    episode = replace(episode, score=Score(11.0, turns=[1.0, 0.0, 0.0]))
    credit = gae_credit(episode, [0.5, 2, 4], gae_lambda=0)
    assert credit.returns.tolist() == [1 + (2 + 4) / 2, 10, 10]
    assert credit.by_turn == [3.5, 6, 8]


def test_a_return_passes_over_tool_output_and_averages_over_branches():
    episode = conversation(100.0, (None, 2), (0, 1), (0, 2))
    assert episode.trace.turns_of_tokens().tolist() == [0, 0, 2, 2, 1]
    algorithm = Algorithm(AlgorithmConfig(name="reinforce++", scale_advantages=False), LIMIT)
    credit = algorithm.credit([Group("", (episode,))], {"e": np.array([1.0, 2, 4, 8, 16])})["e"]
    to_come = np.array([1 + 2 + 14, 2 + 14, 4 + 8, 8, 16])
    assert credit.by_token == pytest.approx(to_come.mean() - to_come)
    assert credit.by_turn == pytest.approx(credit.by_token[[0, 4, 2]])


@pytest.mark.parametrize(
    ("episode_tokens", "share", "penalty"),
    [(None, 0.2, 0), (None, 1, 2 * 0.6), (None, 0.5, 2 * 0.2), (12, 0.5, 2 * 5 / 6)],
)
def test_the_length_penalty_goes_by_the_nearest_limit(episode_tokens, share, penalty):
    failed = Episode("failed", Example("", []), Trace(()), "", "stop", Score(0.0))
    config = AlgorithmConfig(length_penalty=2, length_penalty_share=share, scale_advantages=False)
    group = Group("", (conversation(0.0, (None, 6), (0, 5)), failed))
    credit = Algorithm(config, LIMIT, episode_tokens).credit([group], {})
    assert credit["e"].by_turn == pytest.approx([-penalty / 2] * 2)
    cut = Group("", (replace(group.episodes[0], limit="context"), failed))
    assert Algorithm(config, 1000).credit([cut], {})["e"].by_turn == [-1, -1]


@pytest.mark.parametrize("name", ["rloo", "reinforce++"])
@pytest.mark.parametrize("rewards", [[0.7] * 7, [0.1 + 0.2, 0.3], [0.9], [None], [0.95] * 7 + [0.35]])
def test_no_baseline_makes_an_advantage_of_rounding(name, rewards):
    trace = Trace((sampled_span([7], Span(np.int32([5]))),))
    episodes = tuple(Episode(str(n), None, trace, "", "stop", Score(r)) for n, r in enumerate(rewards))
    credit = Algorithm(AlgorithmConfig(name=name, scale_advantages=True), LIMIT).credit(
        [Group("", episodes)], {}
    )
    largest = max((abs(own.by_turn[0]) for own in credit.values()), default=0)
    assert 1 < largest < math.sqrt(9) if 0.35 in rewards else largest == 0


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"loss": "gpso"}, "one of ppo, gspo, cispo"),
        ({"advantage": "vtrace"}, "one of grpo, rloo"),
        ({"discount": 0.9}, "no effect without a critic"),
        ({"kl_estimator": "k1", "kl_coef": 0.1}, "would scale to full size"),
        ({"kl_estimator": "k2"}, "no effect without algorithm.kl_coef"),
        ({"length_penalty_share": 0.5}, "no effect without algorithm.length_penalty"),
        ({"loss": "a.py:f", "clip_low": 0.1}, "no effect with your own"),
        ({"advantage": "a.py:f", "scale_advantages": True}, "no effect with your own"),
    ],
)
def test_a_setting_that_means_nothing_is_refused(settings, complaint):
    config = {"model": {"path": "a/b"}, "data": {"path": "/a"}, "task": {"reward": "math"}}
    with pytest.raises(InputError, match=complaint):
        load_config(config | {"algorithm": settings})
