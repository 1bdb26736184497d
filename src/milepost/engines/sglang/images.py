"""Images on SGLang, which makes their pixels and tokens itself, and so must be made to agree with us."""

import asyncio
import base64
import functools
import io
import json
import shlex
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from milepost.engines.http.wire import GenerateBody
from milepost.engines.sglang.wire import ServerInfo
from milepost.errors import InputError
from milepost.images import Image, Images, Placed
from milepost.models import Architecture
from milepost.models.general.architecture import GeneralArchitecture
from milepost.models.vision.processor import ImageProcessor
from milepost.models.vision.showing import Shown, only_as_text
from milepost.trace import Ints

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
"""Those that were seen to agree with the trainer. For most others, SGLang tokenises a prompt again."""
OR_NATIVE = 'set rollout.backend = "native".'
_SWITCHES = (
    "enable-token-space-processor",  # Or it decodes a prompt, and looks for images in the text.
    "enable-precise-embedding-interpolation",  # Or Qwen3-VL's tower has other positions than in transformers.
)
_SEEK_OPENERS = ("qwen2_vl", "qwen2_5_vl")
"""SGLang looks at the token after each opener, and fails if there is none."""
_KEPT_PICTURES = 64
_encoders = ThreadPoolExecutor(thread_name_prefix="png")


class Reading(NamedTuple):
    """A prompt, as SGLang is given it."""

    ids: list[int]
    """What it must run: ours, with a stand-in for each stray placeholder."""
    sent: list[int]
    """With one placeholder for each image, which it repeats."""
    pictures: list[str]


class Eyes:
    """For a model that the trainer can show images."""

    def __init__(self, shape: GeneralArchitecture, vision: ImageProcessor) -> None:
        config = shape.blueprint.config
        self.vision, self._family = vision, str(config.model_type)
        self.is_known = self._family in FAMILIES
        self.opener: int = config.vision_start_token_id if self.is_known else -1
        """The id before each image."""
        rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
        self._says_interleaved = bool(rope.get("mrope_interleaved"))

    @property
    def settings(self) -> dict[str, Any]:
        """All of the processor's, since a server may have read its own from other files."""
        own = {key: value for key, value in self.vision.settings.items() if not key.endswith("_pixels")}
        # Pictures come scaled. Its warm-up's does not, and would fail without `do_resize`.
        return own | {"do_resize": True, "size": {"shortest_edge": 1, "longest_edge": 2**31}}

    @property
    def options(self) -> list[str]:
        if not self.is_known:
            return []
        settings = json.dumps({"image": self.settings}, separators=(",", ":"))
        options = [*(f"--{name}" for name in _SWITCHES), "--image-processor-backend", "pil"]
        return [*options, "--mm-process-config", settings]

    def fault_in(self, info: ServerInfo) -> str | None:
        """It continues a sentence about the server."""
        if not self.is_known or (
            all(map(info.is_set, _SWITCHES))
            and info.value_of("image-processor-backend") == "pil"
            and (info.value_of("mm-process-config") or {}).get("image") == self.settings
        ):
            return None
        return f"would not read images as the trainer does. Start it with {shlex.join(self.options)}"

    def check(self, tokens: Ints, images: Images) -> None:
        """Raises InputError for images that no server would read rightly."""
        if images and not self.is_known:
            raise InputError(
                f"SGLang is not known to read the images of a {self._family} model as the trainer does, only "
                f"those of {', '.join(FAMILIES)}. Leave the images out, or {OR_NATIVE}"
            )
        if images and self._says_interleaved != (interleaves := self._family.startswith("qwen3")):
            raise InputError(  # transformers goes by the family, and SGLang by the config.
                "SGLang would give images other positions than the trainer. In the model's config.json, "
                f'set "mrope_interleaved": {json.dumps(interleaves)} beside "mrope_section".'
            )
        if any(not placed.start or tokens[placed.start - 1] != self.opener for placed in images):
            raise InputError(
                "An image does not follow <|vision_start|>, by which SGLang finds its positions. "
                f"Use the model's own chat template, or {OR_NATIVE}"
            )
        if images and tokens[-1] == self.opener and self._family in _SEEK_OPENERS:
            raise InputError(
                "SGLang fails on a prompt that has images and ends in <|vision_start|>. Add its id, "
                f"{self.opener}, to rollout.stop_token_ids, or {OR_NATIVE}"
            )

    async def read(self, body: GenerateBody) -> Reading:
        tokens, spans = np.array(body.input_ids), body.sampling_params.custom_params.image_spans or ()
        files = [await asyncio.to_thread(Image.from_base64, url) for url in body.image_data or ()]
        pictured = zip(files, spans, strict=True)
        images = tuple(Placed(image, start, end - start) for image, (start, end) in pictured)
        ids = only_as_text(torch.from_numpy(tokens), Shown(images), *self.vision.placeholders).numpy()
        sent = np.delete(ids, [cell for placed in images for cell in range(placed.start + 1, placed.end)])
        # Other requests wait for the same picture, so one that is cancelled must leave it be.
        pictures = [asyncio.shield(asyncio.wrap_future(_picture_of(file, self.vision))) for file in files]
        return Reading(ids.tolist(), sent.tolist(), await asyncio.gather(*pictures))


def eyes_of(shape: Architecture) -> Eyes | None:
    if isinstance(shape, GeneralArchitecture) and isinstance(shape.vision, ImageProcessor):
        return Eyes(shape, shape.vision)
    return None


@functools.lru_cache(_KEPT_PICTURES)
def _picture_of(image: Image, vision: ImageProcessor) -> Future[str]:
    """Never the file itself: SGLang drops transparency, and its Pillow rounds differently in scaling."""

    def encode() -> str:
        settings = vision.settings
        _, height, width = vision.process(["", ""], [image]).pixels["image_grid_thw"][0].tolist()
        size = width * settings["patch_size"], height * settings["patch_size"]
        image.pil().resize(size, settings["resample"]).save(buffer := io.BytesIO(), "png", compress_level=1)
        return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    return _encoders.submit(encode)
