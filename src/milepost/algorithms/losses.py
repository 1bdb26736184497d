"""Losses return sums over the tokens that they are given. The framework divides, once."""

from collections.abc import Mapping

import torch
from torch import Tensor

from milepost.algorithms.corrections import correct, log_ratio
from milepost.config import AlgorithmConfig
from milepost.models import NO_ID, TokenScores
from milepost.runtime.messages import remote

_LEAST_REST = 1e-6
"""What is left of a probability of 1 below this is fp32 rounding."""


@remote
def policy_loss(
    config: AlgorithmConfig, scores: TokenScores, inputs: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The sum named `tokens` is what the loss is divided by. `Algorithm.inputs` makes the inputs.

    A micro-batch may hold only part of an episode. So whatever depends on a whole one comes as an input.
    """
    logprobs, estimator = scores.logprobs, config.recipe.kl_estimator
    start = inputs.get("start_logprobs", logprobs.detach())
    weights, live, beyond_limit = correct(config, start, inputs["sampled_logprobs"])
    sums = {
        "tokens": live.sum(),
        "correction/weight": weights.sum(),
        "correction/beyond_limit": beyond_limit.sum(),
    }
    if "losses" in inputs:  # A user's.
        losses = inputs["losses"] * weights
    elif config.recipe.loss == "likelihood":
        losses = -logprobs
    else:
        losses, clipped = _surrogate(config, logprobs, start, inputs)
        losses, sums["clip_rate"] = losses * weights, (clipped & live & (inputs["advantages"] != 0)).sum()
    if config.kl_coef:
        divergences = _divergences(estimator, logprobs, inputs["reference_logprobs"]) * live
        sums["kl"] = divergences.sum()
        if estimator != "k1":  # Its gradient is 0 in expectation, so it acts through the advantages.
            losses = losses + config.kl_coef * divergences
    if config.entropy_coef:
        losses = losses - config.entropy_coef * scores.entropies * live
    if "teacher_logprobs" in inputs:
        divergences = _from_teacher(config, scores, inputs, start, weights) * live
        losses, sums["teacher_kl"] = losses + inputs["teacher_coefs"] * divergences, divergences.sum()
    sums["loss"] = (losses * inputs.get("shares", 1.0)).sum()
    if "losses" in inputs:
        slopes = (inputs["logprob_slopes"], inputs["entropy_slopes"])
        sums["loss"] += sum(
            (slope * (x - x.detach())).sum() for slope, x in zip(slopes, scores[:2], strict=True)
        )
    return sums


def learns_only_from_advantages(config: AlgorithmConfig, inputs: Mapping[str, Tensor]) -> bool:
    """Whether `policy_loss` has no gradient at a token whose advantage is 0."""
    has_kl_term = config.kl_coef and config.recipe.kl_estimator != "k1"
    has_other_terms = has_kl_term or config.entropy_coef or config.recipe.loss == "likelihood"
    return not has_other_terms and inputs.keys().isdisjoint({"losses", "teacher_logprobs"})


@remote
def value_loss(scores: TokenScores, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {"loss": (scores.values - inputs["returns"]).square().sum() / 2}


def _surrogate(
    config: AlgorithmConfig, logprobs: Tensor, start: Tensor, inputs: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether it was clipped."""
    recipe, advantages = config.recipe, inputs["advantages"]
    low, high = 1 - recipe.clip_low, 1 + recipe.clip_high
    if (
        recipe.loss == "gspo"
    ):  # The value of the episode's ratio, and the gradient of this token's part in it.
        ratios = (logprobs - logprobs.detach() + inputs.get("episode_log_ratios", 0.0)).exp()
    else:
        ratios = log_ratio(logprobs, start).exp()
    bounded = ratios.detach().clamp(low, high)
    if recipe.loss == "cispo":
        return -bounded * advantages * logprobs, bounded != ratios
    clipped = torch.where(advantages > 0, ratios > high, ratios < low)
    return -torch.where(clipped, bounded, ratios) * advantages, clipped


def _from_teacher(
    config: AlgorithmConfig, scores: TokenScores, inputs: Mapping[str, Tensor], start: Tensor, weights: Tensor
) -> Tensor:
    """Each position's reverse KL divergence.

    No gradient goes through the log-ratios. That part is 0 in expectation, but its rounding is not, and Adam
    would scale that up to a full step for a student that equals its teacher.
    """
    teacher = inputs["teacher_logprobs"]
    if scores.id_logprobs is None:
        now = scores.logprobs.detach()
        weights = weights * log_ratio(now, start).exp().clamp(max=config.correction_limit)
        return weights * (now - teacher) * (scores.logprobs - now).exp()
    # All ids outside the set count as one, which makes this a divergence too, and a lower bound.
    is_real = inputs["ids"] != NO_ID
    ours, theirs = scores.id_logprobs.exp() * is_real, teacher.exp() * is_real
    our_rest, their_rest = 1 - ours.sum(1), 1 - theirs.sum(1)
    of_rest = (our_rest.clamp(min=_LEAST_REST) / their_rest.clamp(min=_LEAST_REST)).log()
    return (ours * (scores.id_logprobs - teacher).detach()).sum(1) + our_rest * of_rest.detach()


def _divergences(estimator: str, logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's estimators of the KL divergence from the reference."""
    log_ratios = log_ratio(reference, logprobs)
    match estimator:
        case "k1":
            return -log_ratios
        case "k2":
            return log_ratios.square() / 2
        case _:
            return log_ratios.expm1() - log_ratios
