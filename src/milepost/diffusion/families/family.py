"""What the sampler and the trainer ask of a kind of pipeline."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from milepost.config import DiffusionConfig
from milepost.diffusion.files import TRANSFORMER, PipelineFiles, diffusers
from milepost.errors import InputError

Condition = dict[str, Tensor]
"""Prompts as the transformer takes them, by the names of its arguments, with a row for each."""
EULER, _UNIPC = "FlowMatchEulerDiscreteScheduler", "UniPCMultistepScheduler"


class Side(NamedTuple):
    """The sizes that a model can produce along one axis."""

    usual: int
    step: int
    most: int
    least: int | None = None
    """Unless given, `step`."""

    def choose(self, key: str, size: int | None) -> int:
        sizes = range(self.least or self.step, self.most + 1, self.step)
        if (size := size or self.usual) in sizes:
            return size
        nearest = sorted(sorted(sizes, key=lambda other: abs(other - size))[:2])
        if len(sizes) == 1:
            raise InputError(
                f"diffusion.{key} is {size}, but this model produces only {sizes[0]}. Remove it."
            )
        raise InputError(
            f"diffusion.{key} is {size}, which this model cannot produce. It takes {sizes[0]} to {sizes[-1]} "
            f"in steps of {self.step}. Set it to {' or '.join(map(str, nearest))}."
        )


STILL = Side(1, 1, 1)


class Geometry(NamedTuple):
    frames: Side
    height: Side
    width: Side
    channels: int
    """Of the latents."""
    shrinkage_px: int
    """The pixels along each side of a latent."""


class Family(ABC):
    pipeline: ClassVar[str]
    transformer_class: ClassVar[str]
    vae_class: ClassVar[str]
    usual_prompt_tokens: ClassVar[int]
    pads_prompts: ClassVar[bool] = True
    """Whether all come to one length, so that a prompt and its negative can share a pass."""
    decodes_in_fp32: ClassVar[bool] = False

    def __init__(self, files: PipelineFiles, config: DiffusionConfig) -> None:
        self.files, self.prompt_tokens = files, config.max_prompt_tokens or self.usual_prompt_tokens
        files.check_parts()
        with torch.device("meta"):
            self.config = self.new_transformer().config
            self.vae = self._new("vae", self.vae_class).config
        self._check()
        self._scheduler = self._read_scheduler()
        geometry = self._geometry()
        frames = geometry.frames.choose("frames", config.frames)
        height = geometry.height.choose("height_px", config.height_px)
        width = geometry.width.choose("width_px", config.width_px)
        self.size = frames, height, width
        depth, shrinkage = (frames - 1) // geometry.frames.step + 1, geometry.shrinkage_px
        self.latent_shape = geometry.channels, depth, height // shrinkage, width // shrinkage
        self.tokens = depth * (height // geometry.height.step) * (width // geometry.width.step)

    @abstractmethod
    def encode_prompts(self, pipeline: Any, prompts: Sequence[str], device: torch.device) -> Condition: ...

    @abstractmethod
    def predict(
        self, transformer: nn.Module, latents: Tensor, timesteps: Tensor, prompts: Condition
    ) -> Tensor:
        """The velocity, in the shape of the latents."""

    @abstractmethod
    def _geometry(self) -> Geometry: ...

    def guide(self, velocity: Tensor, negative: Tensor, scale: float) -> Tensor:
        return negative + scale * (velocity - negative)

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """To `[samples, 3, frames, height, width]`, from -1 to 1."""
        mean, spread = self._statistics(latents)
        pixels: Tensor = vae.decode((latents * spread + mean).to(vae.dtype)).sample
        return pixels

    def encode(self, vae: Any, pixels: Tensor) -> Tensor:
        """The reverse, to the likeliest latents."""
        latents: Tensor = vae.encode(pixels.to(vae.dtype)).latent_dist.mode().float()
        mean, spread = self._statistics(latents)
        return (latents - mean) / spread

    def new_transformer(self) -> Any:
        return self._new(TRANSFORMER, self.transformer_class)

    def schedule(self, steps: int) -> Any:
        """The pipeline's own scheduler, set to so many steps."""
        scheduler = type(self._scheduler).from_config(settings := self._scheduler.config)
        arguments = self._schedule_arguments(steps)
        if settings.get("use_dynamic_shifting"):
            least, most = settings.get("base_image_seq_len", 256), settings.get("max_image_seq_len", 4096)
            low, high = settings.get("base_shift", 0.5), settings.get("max_shift", 1.15)
            arguments["mu"] = low + (high - low) * (self.tokens - least) / (most - least)
        scheduler.set_timesteps(steps, **arguments)
        return scheduler

    def activation_values(self) -> int:
        """Roughly those that one sample's pass keeps for its backward pass, and rather too many."""
        width = self.config.num_attention_heads * self.config.attention_head_dim
        return math.prod([64, int(width), int(self.config.num_layers), self.tokens + self.prompt_tokens])

    def _check(self) -> None:  # noqa: B027 - some have no variants to refuse
        """Raises InputError for a variant that is not supported."""

    def _schedule_arguments(self, steps: int) -> dict[str, Any]:
        return {}

    def _statistics(self, like: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The mean and spread of the VAE's latents, which the transformer's have had taken out."""
        columns = torch.tensor([self.vae.latents_mean, self.vae.latents_std]).to(
            like.device, non_blocking=True
        )
        return columns[0].view(-1, 1, 1, 1), columns[1].view(-1, 1, 1, 1)

    def _new(self, part: str, kind: str) -> Any:
        if (found := self.files.parts.get(part, ("", "missing"))[1]) != kind:
            raise self.files.refusal(f"its {part} is {found!s:.80}, where a {self.pipeline} needs {kind}")
        if (config := self.files.config_of(part)).get("quantization_config"):
            raise self.files.refusal(f"its {part} is quantised. Give the pipeline in bf16 or fp32")
        try:
            return getattr(diffusers(), kind).from_config(config)
        except Exception as error:  # A bad value fails wherever it is first used.
            raise self.files.refusal(f"its {part}/config.json describes no {kind}: {error}") from error

    def _read_scheduler(self) -> Any:
        kind = self.files.parts.get("scheduler", ("", "missing"))[1]
        settings = self.files.config_of("scheduler", "scheduler_config.json")
        is_plain = kind == EULER and not (
            settings.get("invert_sigmas") or settings.get("stochastic_sampling")
        )
        if not is_plain and not (kind == _UNIPC and settings.get("use_flow_sigmas")):
            raise self.files.refusal(
                f"its scheduler is {kind!s:.80}. Give it a {EULER} without invert_sigmas or "
                f"stochastic_sampling, or a {_UNIPC} with use_flow_sigmas"
            )
        return getattr(diffusers(), kind).from_config(settings)
