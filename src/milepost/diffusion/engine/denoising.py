"""From noise to pixels, for the samples of one pass."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from milepost.diffusion.coders import Coders
from milepost.diffusion.families import Condition
from milepost.diffusion.families.family import EULER
from milepost.diffusion.model import FlowModel
from milepost.diffusion.process import Noise, noised, step_logprobs, step_mean, step_variance, strides_of
from milepost.diffusion.trace import Drawn, Encoding, Move, Probe, Stride, Trajectory
from milepost.hardware import wait_for_stream


class Course(NamedTuple):
    steps: int
    noise_level: float = 0.0
    window: range = range(0)
    """With noise, the steps that have it and are recorded. Without, those at which the result is probed."""


class Prompted(NamedTuple):
    """One prompt."""

    on_device: Condition
    on_host: Encoding

    @classmethod
    def of(cls, text: str, coders: Coders) -> "Prompted":
        condition = coders.encode_prompts([text])
        exact = {name: own.float() if own.is_floating_point() else own for name, own in condition.items()}
        return cls(condition, {name: own.cpu().numpy() for name, own in exact.items()})


class Denoising:
    def __init__(
        self,
        model: FlowModel,
        course: Course,
        prompt: Prompted,
        negative: Prompted | None,
        seeds: Sequence[int],
    ) -> None:
        self._model, self._course, self._prompt, self._negative = model, course, prompt, negative
        family = model.design.family
        scheduler = family.schedule(course.steps)
        sigmas, timesteps = scheduler.sigmas.tolist(), scheduler.timesteps.tolist()
        self._strides = strides_of(sigmas, timesteps, course.noise_level, course.window)
        # One that looks back over several steps is a better solver than Euler's, but only without noise.
        self._solver = None if course.noise_level or type(scheduler).__name__ == EULER else scheduler
        self._noise = Noise(seeds, family.latent_shape, model.device)
        self._latents = self._noise.draw()
        self._records: list[tuple[type[Move | Probe], Stride, int, tuple[Tensor, ...]]] = []
        self._versions: list[int] = []

    def passes(self) -> Iterator[Callable[[int], None]]:
        """To be called in order, each with the version of the weights, which may change between two."""
        yield from (partial(self._step, number) for number in range(self._course.steps))
        if not self._course.noise_level:
            yield from (partial(self._probe, self._strides[number]) for number in self._course.window)

    def result(self, coders: Coders) -> Drawn:
        pixels, are_finite = coders.decode(self._latents)
        wait_for_stream(self._model.device)
        tensors = {
            id(tensor): tensor for *_, own in self._records for tensor in own
        }  # Neighbours share some.
        arrays: dict[int, Any] = {key: tensor.cpu().numpy() for key, tensor in tensors.items()}
        # Such a sample gets no weight, but stays in its pass, where zero times NaN would spoil the gradient.
        for array in arrays.values():
            array[~are_finite.cpu().numpy()] = 0
        steps = tuple(
            kind(stride, version, *(arrays[id(tensor)] for tensor in own))
            for kind, stride, version, own in self._records
        )
        negative = self._negative.on_host if self._negative and self._course.noise_level else None
        trajectory = Trajectory(self._prompt.on_host if steps else {}, negative, steps)
        return Drawn(trajectory, pixels.cpu().numpy(), are_finite.tolist(), self._versions)

    def _step(self, number: int, version: int) -> None:
        stride, latents = self._strides[number], self._latents
        velocity = self._predict(latents, stride, self._negative, version)
        if self._solver:
            self._latents = self._solver.step(velocity, self._solver.timesteps[number], latents).prev_sample
        elif not stride.diffusion:
            self._latents = step_mean(stride, latents, velocity)
        else:
            mean = step_mean(stride, latents, velocity)
            self._latents = mean + step_variance(stride) ** 0.5 * self._noise.draw()
            logprobs = step_logprobs(stride, mean, self._latents)
            self._records.append((Move, stride, version, (latents, self._latents, logprobs)))

    def _probe(self, stride: Stride, version: int) -> None:
        clean, noise = self._latents, self._noise.draw()
        velocity = self._predict(noised(clean, noise, stride.sigma), stride, None, version)
        self._records.append((Probe, stride, version, (clean, noise, velocity)))

    @torch.no_grad()
    def _predict(self, latents: Tensor, stride: Stride, negative: Prompted | None, version: int) -> Tensor:
        self._versions.append(version)
        timesteps = latents.new_full([len(latents)], stride.timestep)
        velocity: Tensor = self._model(
            latents, timesteps, self._prompt.on_device, negative and negative.on_device
        )
        return velocity
