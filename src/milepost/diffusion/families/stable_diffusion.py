"""Stable Diffusion 3 and 3.5."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from milepost.diffusion.families.family import STILL, Condition, Family, Geometry, Side

_MOST_PATCHES = 1024
"""Along a side, for a model whose positions have no table."""


class StableDiffusion3(Family):
    pipeline, transformer_class, vae_class = (
        "StableDiffusion3Pipeline",
        "SD3Transformer2DModel",
        "AutoencoderKL",
    )
    usual_prompt_tokens = 256

    def encode_prompts(self, pipeline: Any, prompts: Sequence[str], device: torch.device) -> Condition:
        states, _, pooled, _ = pipeline.encode_prompt(
            list(prompts),
            None,
            None,
            device,
            do_classifier_free_guidance=False,
            max_sequence_length=self.prompt_tokens,
        )
        return {"encoder_hidden_states": states, "pooled_projections": pooled}

    def predict(
        self, transformer: nn.Module, latents: Tensor, timesteps: Tensor, prompts: Condition
    ) -> Tensor:
        velocity: Tensor = transformer(latents.squeeze(2), timestep=timesteps, **prompts, return_dict=False)[
            0
        ]
        return velocity.unsqueeze(2)

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        return super().decode(vae, latents.squeeze(2)).unsqueeze(2)

    def encode(self, vae: Any, pixels: Tensor) -> Tensor:
        return super().encode(vae, pixels.squeeze(2)).unsqueeze(2)

    def _geometry(self) -> Geometry:
        shrinkage = 2 ** (len(self.vae.block_out_channels) - 1)
        patch = shrinkage * self.config.patch_size
        most = patch * (self.config.pos_embed_max_size or _MOST_PATCHES)
        side = Side(shrinkage * self.config.sample_size, patch, most)
        return Geometry(STILL, side, side, self.config.in_channels, shrinkage)

    def _statistics(self, like: Tensor) -> tuple[float, float]:
        return self.vae.shift_factor or 0.0, 1 / self.vae.scaling_factor
