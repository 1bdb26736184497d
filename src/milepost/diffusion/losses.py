"""Each loss takes one denoising step of some samples, and gives a number for each. The framework divides."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from milepost.algorithms.own import UsersFunction
from milepost.config import AlgorithmConfig, DiffusionConfig
from milepost.diffusion.process import mean_square
from milepost.errors import RunError
from milepost.runtime.user_code import load_function

_MOST_ADVANTAGE = 5.0
"""Both papers' code clips advantages here."""
_LEAST_ERROR = 1e-5


@dataclass(frozen=True)
class DenoisingStep:
    """What a loss receives. All is fp32 on the trainer's device, with a first axis of samples."""

    velocity: Tensor
    """`[samples, channels, frames, height, width]`, under the current weights. It has the gradient."""
    latents: Tensor
    """Where it was predicted."""
    sigma: Tensor
    """Their share of noise, as `[samples, 1, 1, 1, 1]`."""
    advantages: Tensor
    """Under `sft`, ones."""
    logprobs: Tensor | None = None
    """`flow_grpo`: of the step that was taken, as a mean over its elements. It has the gradient too."""
    sampled_logprobs: Tensor | None = None
    target: Tensor | None = None
    """`nft` and `sft`: the noise less the clean latents."""
    sampled_velocity: Tensor | None = None
    """`nft`: under the weights that drew the samples."""


Loss = Callable[[DenoisingStep], dict[str, Tensor]]
"""Gives `loss`, and whatever else is to be averaged and logged."""


def loss_of(algorithm: AlgorithmConfig, diffusion: DiffusionConfig) -> Loss:
    """Raises InputError if a user's does not load."""
    if setting := algorithm.own("loss"):
        return _OwnLoss("algorithm.loss", load_function("algorithm.loss", setting, "step"))
    if algorithm.name == "flow_grpo":
        return partial(flow_grpo, algorithm.recipe.clip_low, algorithm.recipe.clip_high)
    return partial(negative_aware, diffusion.nft_beta) if algorithm.name == "nft" else flow_matching


def flow_grpo(clip_low: float, clip_high: float, step: DenoisingStep) -> dict[str, Tensor]:
    """Liu et al., 2025."""
    assert step.logprobs is not None
    assert step.sampled_logprobs is not None
    advantages = step.advantages.clamp(-_MOST_ADVANTAGE, _MOST_ADVANTAGE)
    ratios = (step.logprobs - step.sampled_logprobs).exp()
    plain, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - clip_low, 1 + clip_high)
    return {"loss": torch.where(clipped > plain, clipped, plain), "clip_rate": clipped > plain}


def negative_aware(beta: float, step: DenoisingStep) -> dict[str, Tensor]:
    """DiffusionNFT (Zheng et al., 2025).

    The change from the sampling policy is fitted to good samples, and its mirror image to bad ones.
    """
    assert step.target is not None
    assert step.sampled_velocity is not None
    change, miss = step.velocity - step.sampled_velocity, step.sampled_velocity - step.target
    positive, negative = (_scaled_error(step.sigma * (miss + sign * beta * change)) for sign in (1, -1))
    goodness = (step.advantages / _MOST_ADVANTAGE).clamp(-1, 1) / 2 + 0.5
    loss = _MOST_ADVANTAGE / beta * (goodness * positive + (1 - goodness) * negative)
    return {"loss": loss, "velocity_drift": mean_square(change)}


def flow_matching(step: DenoisingStep) -> dict[str, Tensor]:
    assert step.target is not None
    return {"loss": mean_square(step.velocity - step.target)}


def _scaled_error(errors: Tensor) -> Tensor:
    """Of the predicted clean latents, over its own size, so that every noise level counts alike."""
    return mean_square(errors) / errors.detach().abs().flatten(1).mean(1).clamp(min=_LEAST_ERROR)


class _OwnLoss(UsersFunction):
    def __call__(self, step: DenoisingStep) -> dict[str, Tensor]:
        losses, samples = self._call(step), len(step.velocity)
        if not isinstance(losses, Tensor) or losses.shape != (samples,):
            found = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise RunError(
                f"algorithm.loss returned {found}. It must return a tensor of one loss for each sample."
            )
        if step.velocity.requires_grad and not losses.requires_grad:
            raise RunError("algorithm.loss has no gradient. Compute it from step.velocity or step.logprobs.")
        return {"loss": losses}
