"""Wan 2.1, and the models of Wan 2.2 that have one transformer: text to video."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from milepost.diffusion.families.family import Condition, Family, Geometry, Side

_USUAL_FRAMES, _USUAL_HEIGHT_PX, _USUAL_WIDTH_PX = 81, 480, 832


class Wan(Family):
    pipeline, transformer_class, vae_class = "WanPipeline", "WanTransformer3DModel", "AutoencoderKLWan"
    usual_prompt_tokens, decodes_in_fp32 = 512, True

    def encode_prompts(self, pipeline: Any, prompts: Sequence[str], device: torch.device) -> Condition:
        states, _ = pipeline.encode_prompt(
            list(prompts),
            do_classifier_free_guidance=False,
            max_sequence_length=self.prompt_tokens,
            device=device,
        )
        return {"encoder_hidden_states": states}

    def predict(
        self, transformer: nn.Module, latents: Tensor, timesteps: Tensor, prompts: Condition
    ) -> Tensor:
        velocity: Tensor = transformer(latents, timesteps, **prompts, return_dict=False)[0]
        return velocity

    def _check(self) -> None:
        if "transformer_2" in self.files.parts:
            raise self.files.refusal("it has two transformers. Give a Wan model with one, such as Wan 2.1")
        if self.config.in_channels != self.vae.z_dim or self.config.patch_size[0] != 1:
            raise self.files.refusal(
                "its transformer does not take plain latents. Give a text-to-video model"
            )

    def _geometry(self) -> Geometry:
        most, shrinkage, pace = (
            self.config.rope_max_seq_len,
            self.vae.scale_factor_spatial,
            self.vae.scale_factor_temporal,
        )
        _, tall, wide = (shrinkage * patch for patch in self.config.patch_size)
        return Geometry(
            Side(_USUAL_FRAMES, pace, 1 + pace * (most - 1), least=1),
            Side(_USUAL_HEIGHT_PX, tall, tall * most),
            Side(_USUAL_WIDTH_PX, wide, wide * most),
            self.vae.z_dim,
            shrinkage,
        )
