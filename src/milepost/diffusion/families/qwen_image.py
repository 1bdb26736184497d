"""Qwen-Image. Its transformer takes 2 x 2 latents as one token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from milepost.diffusion.families.family import STILL, Condition, Family, Geometry, Side

_PATCH = 2
_USUAL_LATENTS, _MOST_PATCHES = 128, 4096


class QwenImage(Family):
    pipeline, transformer_class = "QwenImagePipeline", "QwenImageTransformer2DModel"
    vae_class, usual_prompt_tokens, pads_prompts = "AutoencoderKLQwenImage", 512, False

    def encode_prompts(self, pipeline: Any, prompts: Sequence[str], device: torch.device) -> Condition:
        states, mask = pipeline.encode_prompt(list(prompts), device, max_sequence_length=self.prompt_tokens)
        return {"encoder_hidden_states": states} | (
            {} if mask is None else {"encoder_hidden_states_mask": mask}
        )

    def predict(
        self, transformer: nn.Module, latents: Tensor, timesteps: Tensor, prompts: Condition
    ) -> Tensor:
        patches = _to_patches(latents)
        samples, _, height, width = patches.shape
        velocity: Tensor = transformer(
            patches.flatten(2).mT.contiguous(),
            timestep=timesteps / 1000,
            img_shapes=[[(1, height, width)]] * samples,
            **prompts,
            return_dict=False,
        )[0]
        return _from_patches(velocity.mT.unflatten(2, (height, width)))

    def guide(self, velocity: Tensor, negative: Tensor, scale: float) -> Tensor:
        """Each token keeps the length that it has without guidance."""
        plain, guided = _to_patches(velocity), _to_patches(super().guide(velocity, negative, scale))
        return _from_patches(guided * (plain.norm(dim=1, keepdim=True) / guided.norm(dim=1, keepdim=True)))

    def _check(self) -> None:
        for variant in ("guidance_embeds", "zero_cond_t", "use_additional_t_cond", "use_layer3d_rope"):
            if self.config.get(variant):
                raise self.files.refusal(f"its transformer has {variant}. Give a plain text-to-image model")

    def _geometry(self) -> Geometry:
        shrinkage = 2 ** len(self.vae.temperal_downsample)
        side = Side(shrinkage * _USUAL_LATENTS, shrinkage * _PATCH, shrinkage * _PATCH * _MOST_PATCHES)
        return Geometry(STILL, side, side, self.vae.z_dim, shrinkage)

    def _schedule_arguments(self, steps: int) -> dict[str, Any]:
        return {"sigmas": np.linspace(1, 1 / steps, steps)}


def _to_patches(latents: Tensor) -> Tensor:
    return F.pixel_unshuffle(latents.squeeze(2), _PATCH)


def _from_patches(patches: Tensor) -> Tensor:
    return F.pixel_shuffle(patches, _PATCH).unsqueeze(2)
