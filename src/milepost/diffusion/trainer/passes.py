"""Forward and backward passes, the same on one device and on a rank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from milepost.diffusion.blueprint import Blueprint
from milepost.diffusion.coders import Coders
from milepost.diffusion.families import Condition
from milepost.diffusion.losses import DenoisingStep, loss_of
from milepost.diffusion.model import FlowModel
from milepost.diffusion.process import Noise, mean_square, noised, step_divergences, step_logprobs, step_mean
from milepost.diffusion.trace import Encoding, Move
from milepost.diffusion.trainer.protocol import Outcome, Sampled, Shown, Work
from milepost.hardware import upload, wait_for_stream

_NOISE_LEVELS = 1000


class _Inputs(NamedTuple):
    latents: Tensor
    timesteps: Tensor
    prompts: Condition
    negative: Condition | None = None


class Passes:
    def __init__(
        self, blueprint: Blueprint, model: FlowModel, reference: FlowModel | None, recompute: bool
    ) -> None:
        """Under an adapter, the `reference` is the model itself."""
        settings, self._model, self._reference, self._device = (
            blueprint.settings,
            model,
            reference,
            model.device,
        )
        self._loss, self._kl_coef = (
            loss_of(settings.algorithm, settings.diffusion),
            settings.algorithm.kl_coef,
        )
        if recompute:
            model.body.enable_gradient_checkpointing()
        if settings.algorithm.name == "sft":
            self._coders, self._levels = (
                Coders(blueprint, model.device),
                blueprint.family.schedule(_NOISE_LEVELS),
            )

    def run(self, works: Sequence[Work], has_gradient: bool) -> Outcome:
        """Nothing is read from the device until the end."""
        sums, logprobs = dict[str, Tensor](), list[Tensor]()
        for subject, advantages, weights in works:
            with torch.set_grad_enabled(has_gradient):
                step, divergences = self._pass(subject, self._upload(advantages))
                values = self._loss(step)
                if divergences is not None:
                    values |= {"loss": values["loss"] + self._kl_coef * divergences, "kl": divergences}
                counts = self._upload(weights) > 0
                totals = {name: own.float().where(counts, 0).sum() for name, own in values.items()}
                if has_gradient:
                    totals["loss"].backward()
            sums = {name: total.detach().double() + sums.get(name, 0) for name, total in totals.items()}
            logprobs += [] if step.logprobs is None else [step.logprobs.detach()]
        wait_for_stream(self._device)
        return Outcome({name: s.item() for name, s in sums.items()}, [own.cpu().numpy() for own in logprobs])

    def _pass(self, subject: Sampled | Shown, advantages: Tensor) -> tuple[DenoisingStep, Tensor | None]:
        """With each sample's divergence from the reference, if one is wanted."""
        if isinstance(subject, Shown):
            return self._of_shown(subject, advantages), None
        record, stride = subject.step, subject.step.stride
        if isinstance(record, Move):
            latents = self._upload(record.latents)
        else:
            clean, noise = self._upload(record.clean), self._upload(record.noise)
            latents = noised(clean, noise, stride.sigma)
        negative = self._condition(subject.negative) if subject.negative else None
        timesteps, sigma = latents.new_full([len(latents)], stride.timestep), _column(latents, stride.sigma)
        inputs = _Inputs(latents, timesteps, self._condition(subject.prompt), negative)
        reference, velocity = self._reference_velocity(inputs), self._model(*inputs)
        if not isinstance(record, Move):
            before = self._upload(record.velocity)
            step = DenoisingStep(
                velocity, latents, sigma, advantages, target=noise - clean, sampled_velocity=before
            )
            return step, None if reference is None else mean_square(velocity - reference)
        mean = step_mean(stride, latents, velocity)
        logprobs = step_logprobs(stride, mean, self._upload(record.outcome))
        step = DenoisingStep(velocity, latents, sigma, advantages, logprobs, self._upload(record.logprobs))
        return step, None if reference is None else step_divergences(
            stride, mean, step_mean(stride, latents, reference)
        )

    def _of_shown(self, shown: Shown, advantages: Tensor) -> DenoisingStep:
        """Places in the pipeline's schedule are logit-normal (Esser et al., 2024)."""
        draws = np.array([np.random.default_rng(seed).standard_normal() for seed in shown.seeds])
        places = (_NOISE_LEVELS / (1 + np.exp(draws))).astype(int).clip(max=_NOISE_LEVELS - 1)
        sigma, timesteps = (
            self._upload(own.float().numpy()[places]) for own in (self._levels.sigmas, self._levels.timesteps)
        )
        clean, sigma = self._coders.encode(shown.frames), sigma.view(-1, 1, 1, 1, 1)
        noise = Noise(shown.seeds, clean.shape[1:], self._device).draw()
        latents = noised(clean, noise, sigma)
        velocity = self._model(latents, timesteps, self._coders.encode_prompts(shown.prompts))
        return DenoisingStep(velocity, latents, sigma, advantages, target=noise - clean)

    def _reference_velocity(self, inputs: _Inputs) -> Tensor | None:
        if not self._kl_coef:
            return None
        assert self._reference
        with torch.no_grad(), self._reference.without_adapter():
            velocity: Tensor = self._reference(*inputs)
        return velocity

    def _condition(self, encoding: Encoding) -> Condition:
        return {name: self._upload(values) for name, values in encoding.items()}

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(values, self._device)


def _column(latents: Tensor, value: float) -> Tensor:
    return latents.new_full([len(latents), 1, 1, 1, 1], value)
