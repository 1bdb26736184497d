"""How well an image suits its prompt, by a model that embeds both."""

from collections.abc import Sequence
from typing import overload

import numpy as np
import torch
from transformers import AutoModel, AutoProcessor

from milepost.diffusion.trace import DiffusionEpisode
from milepost.errors import InputError

_MOST_FRAMES = 8


class ClipScorer:
    """A reward, or a group reward, from a model such as CLIP, SigLIP or PickScore.

    The score is the model's logit: the cosine of the two embeddings, times its learnt scale. A video's is the
    mean over up to 8 frames.
    """

    def __init__(self, model: str, device: str | None = None) -> None:
        """Takes a folder or a hub name. Unless given, the device is the first GPU, or else the CPU."""
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        try:
            self._processor = AutoProcessor.from_pretrained(model, trust_remote_code=False)
            self._model = AutoModel.from_pretrained(model, dtype=torch.float32, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"The scorer {model} cannot be loaded. Check its name and the network. {error}"
            ) from error
        if not all(hasattr(self._model, name) for name in ("get_text_features", "get_image_features")):
            raise InputError(
                f"The scorer {model} does not embed both text and images. Give a model like CLIP."
            )
        self._model.to(self._device)

    @overload
    def __call__(self, episodes: DiffusionEpisode) -> float: ...

    @overload
    def __call__(self, episodes: Sequence[DiffusionEpisode]) -> list[float]: ...

    def __call__(self, episodes: DiffusionEpisode | Sequence[DiffusionEpisode]) -> float | list[float]:
        """A group's episodes go through the model together, and their prompt once."""
        if isinstance(episodes, DiffusionEpisode):
            return self([episodes])[0]
        prompts, frames = list(dict.fromkeys(episode.prompt for episode in episodes)), len(episodes[0].pixels)
        moments = np.linspace(0, frames - 1, min(frames, _MOST_FRAMES)).round().astype(int)
        inputs = self._processor(
            text=prompts,
            images=[
                shown[moment] for shown in (episode.frames for episode in episodes) for moment in moments
            ],
            padding="max_length",  # SigLIP reads its last position.
            truncation=True,
            max_length=self._model.config.text_config.max_position_embeddings,
            return_tensors="pt",
        )
        with torch.no_grad():
            logits = self._model(**inputs.to(self._device)).logits_per_image
        scores = logits.unflatten(0, (len(episodes), -1)).mean(1).tolist()
        return [own[prompts.index(episode.prompt)] for episode, own in zip(episodes, scores, strict=True)]
