"""The parts of a pipeline that are not trained: its text encoders and its VAE."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from itertools import chain

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
import transformers
from torch import Tensor, nn

from milepost.diffusion.blueprint import Blueprint
from milepost.diffusion.families import Condition
from milepost.diffusion.files import TRANSFORMER, diffusers
from milepost.diffusion.trace import Pixels
from milepost.errors import InputError
from milepost.hardware import upload
from milepost.images import Image
from milepost.runtime.quiet import without_progress_bars, without_warnings


class Coders:
    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        self._family, self._device, files = blueprint.family, device, blueprint.files
        self._readers = ThreadPoolExecutor(thread_name_prefix="images")
        try:
            with without_warnings(transformers.logging):  # They are about image processors, which none uses.
                pipeline = getattr(diffusers(), self._family.pipeline)
            with without_progress_bars(diffusers().logging, transformers.logging):
                parts = dict(_load_networks(blueprint, device)) | {TRANSFORMER: blueprint.hollow.body}
                self._pipeline = pipeline.from_pretrained(files.whole, **dict.fromkeys(files.absent) | parts)
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Each part's loader has errors of its own.
            raise files.refusal(f"its text encoders or VAE cannot be loaded: {error}") from error

    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> Condition:
        # Stable Diffusion's pipeline would print the end of each prompt that it cuts, at every step.
        with without_warnings(diffusers().logging, transformers.logging):
            return self._family.encode_prompts(self._pipeline, prompts, self._device)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Bytes as `[samples, frames, height, width, 3]`, and whether each sample is finite."""
        pixels, are_finite = [], []
        for part in self._at_once(latents):
            values = self._family.decode(self._pipeline.vae, part).float()
            pixels.append((values / 2 + 0.5).clamp(0, 1).mul(255).round().to(torch.uint8).movedim(1, -1))
            are_finite.append(values.isfinite().flatten(1).all(1))
        return torch.cat(pixels).contiguous(), torch.cat(are_finite)

    @torch.no_grad()
    def encode(self, samples: Sequence[Sequence[Image]]) -> Tensor:
        """Each is its frames, which are scaled to cover the run's size and cut to it around their centre."""
        _, height, width = self._family.size
        frames = self._readers.map(partial(_fitted, width, height), chain.from_iterable(samples))
        pixels = upload(np.stack(list(frames)), self._device).unflatten(0, (len(samples), -1))
        values = (part.movedim(-1, 1).float().contiguous() / 127.5 - 1 for part in self._at_once(pixels))
        return torch.cat([self._family.encode(self._pipeline.vae, part) for part in values])

    def _at_once(self, samples: Tensor) -> Sequence[Tensor]:
        """A single video's pixels can fill a GPU."""
        return samples.split(1) if self._family.size[0] > 1 else [samples]


def _fitted(width: int, height: int, image: Image) -> Pixels:
    return np.asarray(PIL.ImageOps.fit(image.pil(), (width, height), PIL.Image.Resampling.LANCZOS))


def _load_networks(blueprint: Blueprint, device: torch.device) -> Iterator[tuple[str, nn.Module]]:
    """The pipeline's own loader would make up a missing weight, and only warn."""
    files = blueprint.files
    for name, (library, kind) in files.parts.items():
        if name != TRANSFORMER and issubclass(loader := getattr(import_module(library), kind), nn.Module):
            dtype = torch.float32 if name == "vae" and blueprint.family.decodes_in_fp32 else blueprint.dtype
            part, report = loader.from_pretrained(
                files.whole / name, dtype=dtype, use_safetensors=True, output_loading_info=True
            )
            if missing := sorted(report["missing_keys"]):
                raise files.refusal(
                    f"in its {name}, {len(missing)} weights are missing, such as {missing[0]}"
                )
            yield name, part.to(device).requires_grad_(False)
