"""Against the papers' formulas, written out."""

import pytest
import torch

from milepost import DenoisingStep
from milepost.config import AlgorithmConfig, DiffusionConfig
from milepost.diffusion.losses import loss_of
from milepost.diffusion.process import step_divergences, step_variance
from milepost.diffusion.trace import Stride

SHAPE = (4, 2, 1, 3, 3)


def test_flow_grpo_stops_pushing_a_ratio_that_has_left_its_range():
    logprobs = torch.tensor([1.3, 1.3, 0.8, 0.8, 1.0, 1.0]).log().requires_grad_()
    advantages, nothing = torch.tensor([1.0, -1, 1, -1, 2, 9]), torch.zeros(6)
    config = AlgorithmConfig(name="flow_grpo", clip_low=0.1, clip_high=0.2)
    values = loss_of(config, DiffusionConfig())(
        DenoisingStep(nothing, nothing, nothing, advantages, logprobs, sampled_logprobs=nothing)
    )
    values["loss"].sum().backward()
    assert values["loss"].tolist() == pytest.approx([-1.2, 1.3, -0.8, 0.9, -2, -5])
    assert logprobs.grad.tolist() == pytest.approx([0, 1.3, -0.8, 0, -2, -5])
    assert values["clip_rate"].tolist() == [True, False, False, True, False, False]


@pytest.mark.parametrize("beta", [1.0, 0.1])
def test_nft_fits_the_implicit_positive_and_negative_policies(beta):
    torch.manual_seed(0)
    clean, noise, old, new = torch.randn(4, *SHAPE, dtype=torch.float64)
    t, advantages = torch.full((4, 1, 1, 1, 1), 0.7).double(), torch.tensor([-7.0, -1, 0, 2.5]).double()
    noised, velocity = (1 - t) * clean + t * noise, new.requires_grad_()

    def fit(policy):
        errors = noised - t * policy - clean
        return (errors**2).mean((1, 2, 3, 4)) / errors.abs().mean((1, 2, 3, 4)).detach()

    optimality = torch.tensor([0, 0.4, 0.5, 0.75]).double()
    expected = optimality * fit((1 - beta) * old + beta * new) + (1 - optimality) * fit(
        (1 + beta) * old - beta * new
    )
    step = DenoisingStep(velocity, noised, t, advantages, target=noise - clean, sampled_velocity=old)
    ours = loss_of(AlgorithmConfig(name="nft"), DiffusionConfig(nft_beta=beta))(step)["loss"]
    assert torch.allclose(ours, 5 / beta * expected)
    gradients = (torch.autograd.grad(loss.sum(), velocity)[0] for loss in (ours, 5 / beta * expected))
    assert torch.allclose(*gradients, atol=1e-6)


def test_the_divergence_is_that_of_the_two_gaussians():
    torch.manual_seed(0)
    stride, means = Stride(0.8, 0.6, 800, diffusion=1.5), torch.randn(2, *SHAPE)
    gaussians = (torch.distributions.Normal(mean, step_variance(stride) ** 0.5) for mean in means)
    expected = torch.distributions.kl_divergence(*gaussians).flatten(1).mean(1)
    assert torch.allclose(step_divergences(stride, *means), expected)
