"""The parts of a model that see. They are not trained, so what they make of an image holds for good."""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from milepost.errors import InputError, RunError
from milepost.hardware import wait_for_stream
from milepost.images import Image
from milepost.models.general.blueprint import Blueprint, body_name_of, drop_text
from milepost.models.network import copy_weights, give_storage
from milepost.models.vision.processor import ImageProcessor, Processed

_KEPT_BYTES = 2**30
"""Of the host's memory."""
_INNER_OUTPUTS = ("last_hidden_state", "hidden_states", "attentions")


class Sight(NamedTuple):
    """What the language model takes of one image, on the CPU. Rows run over its tokens."""

    features: dict[str, Any]
    per_token: dict[str, Tensor]
    offsets: Tensor | None
    """`[axes, tokens]`, where positions follow the image's grid: how far each is from the plain count."""
    shift: int
    """Likewise, of every token after it."""

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in tree_leaves(self.features))


class Tower:
    """It takes no memory until it is loaded or used. An engine's and a trainer's thread may share one."""

    def __init__(
        self,
        blueprint: Blueprint,
        processor: ImageProcessor,
        weights: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`weights` go by the names in transformers' modules."""
        self._processor, self._device, self._dtype = processor, device, dtype
        self._modules = modules = blueprint.hollow(
            dtype
        )  # Not later: that would change other threads' dtype.
        self._body = modules.get_submodule(body_name_of(modules))
        drop_text(modules)
        self._unloaded: Mapping[str, Tensor] | None = weights
        self._kept: OrderedDict[str, Sight] = OrderedDict()
        """By the image's hash, with the least recently used first."""
        self._kept_bytes = 0
        self._lock = threading.Lock()

    def load(self) -> None:
        with self._lock:
            if self._unloaded is not None:
                self._load(self._unloaded)
                self._unloaded = None

    def look_at(self, images: Sequence[Image]) -> list[Sight]:
        """Each passes through alone, so that its features do not depend on the others."""
        self.load()
        with self._lock:
            sights = {image: self._kept[image.sha256] for image in images if image.sha256 in self._kept}
        new = list(dict.fromkeys(image for image in images if image not in sights))
        with ThreadPoolExecutor() as threads:
            processed = threads.map(lambda image: self._processor.process(["", ""], [image]), new)
            sights |= {image: self._sight_of(image, own) for image, own in zip(new, processed, strict=True)}
        with self._lock:
            for image, sight in sights.items():
                self._keep(image, sight)
        return [sights[image] for image in images]

    def _keep(self, image: Image, sight: Sight) -> None:
        self._kept_bytes += 0 if self._kept.pop(image.sha256, None) else sight.nbytes
        self._kept[image.sha256] = sight
        while self._kept_bytes > _KEPT_BYTES:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes

    @torch.no_grad()
    def _load(self, weights: Mapping[str, Tensor]) -> None:
        modules = self._modules
        for parameter in modules.parameters():
            give_storage(parameter, torch.empty_like(parameter, device=self._device))
        for buffer in modules.buffers():
            give_storage(buffer, buffer.to(self._device, copy=True))
        targets = modules.state_dict()
        try:
            copy_weights(((name, weight) for name, weight in weights.items() if name in targets), targets)
        except ValueError as error:
            raise InputError(
                f"model.path: its vision tower does not load: {error}. Use whole files."
            ) from error
        wait_for_stream(self._device)

    @torch.no_grad()
    def _sight_of(self, image: Image, processed: Processed) -> Sight:
        cells = np.flatnonzero(processed.tokens == self._processor.placeholder)
        own = slice(cells[0], cells[-1] + 1)
        if not np.array_equal(processed.tokens[own], self._processor.tokens_of(image)):
            raise RunError("The model's processor gives two images of one size different tokens.")
        pixels = tree_map_only(Tensor, self._upload, processed.pixels)
        outputs = _call(self._body.get_image_features, pixels, return_dict=True)
        features = {
            name: v for name, v in vars(outputs).items() if v is not None and name not in _INNER_OUTPUTS
        }
        features = tree_map_only(Tensor, lambda part: part.to("cpu", copy=True), features)
        per_token = {name: row[own] for name, row in processed.per_token.items()}
        if not hasattr(self._body, "get_rope_index"):
            return Sight(features, per_token, None, 0)
        followed = np.append(processed.tokens, np.int32(0))
        offsets = _call(self._body.get_rope_index, processed.inputs(followed))[0][:, 0]
        offsets = (offsets - torch.arange(len(followed))).long()
        return Sight(features, per_token, offsets[:, own], int(offsets[0, -1]))

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)


def _call(function: Callable[..., Any], offered: Mapping[str, Any], **keywords: Any) -> Any:
    named = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in named}, **keywords)
