"""The arithmetic of flow matching, in fp32. Engines and trainers call the same functions.

The forward process is `x = (1 - sigma) * clean + sigma * noise`, whose velocity is `noise - clean`. The noisy
reverse process is equation 9 of Flow-GRPO (Liu et al., 2025), which keeps the plain one's marginals.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from milepost.diffusion.trace import Stride


def strides_of(
    sigmas: Sequence[float], timesteps: Sequence[float], noise_level: float = 0.0, noisy: range = range(0)
) -> list[Stride]:
    strides = []
    for number, (sigma, timestep) in enumerate(zip(sigmas, timesteps, strict=False)):
        signal = 1 - sigmas[max(number, 1)]  # At the very start there is none, and the next step's stands in.
        diffusion = noise_level**2 * sigma / signal if number in noisy else 0.0
        strides.append(Stride(sigma, sigmas[number + 1], timestep, diffusion))
    return strides


def noised(clean: Tensor, noise: Tensor, sigma: Tensor | float) -> Tensor:
    return (1 - sigma) * clean + sigma * noise


def step_mean(stride: Stride, latents: Tensor, velocity: Tensor) -> Tensor:
    """Without diffusion, it is Euler's step."""
    if stride.diffusion:
        expected_noise = latents + (1 - stride.sigma) * velocity
        velocity = velocity + stride.diffusion / (2 * stride.sigma) * expected_noise
    return latents + (stride.next_sigma - stride.sigma) * velocity


def step_variance(stride: Stride) -> float:
    return stride.diffusion * (stride.sigma - stride.next_sigma)


def step_logprobs(stride: Stride, mean: Tensor, outcome: Tensor) -> Tensor:
    """For each sample, as a mean over its elements."""
    variance = step_variance(stride)
    return mean_square(outcome - mean) / (-2 * variance) - math.log(2 * math.pi * variance) / 2


def step_divergences(stride: Stride, mean: Tensor, other_mean: Tensor) -> Tensor:
    """The KL divergence of two steps with these means, likewise."""
    return mean_square(mean - other_mean) / (2 * step_variance(stride))


def mean_square(values: Tensor) -> Tensor:
    return values.square().flatten(1).mean(1)


class Noise:
    """Each sample's comes from its own seed, whichever samples are beside it."""

    def __init__(self, seeds: Sequence[int], shape: Sequence[int], device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self._shape, self._device = tuple(shape), device

    def draw(self) -> Tensor:
        return torch.stack(
            [torch.randn(self._shape, generator=g, device=self._device) for g in self._generators]
        )
