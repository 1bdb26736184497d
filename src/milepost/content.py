"""A message's content: a string, or, if it holds images, a list of parts in transformers' form."""

import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from milepost.errors import BadImage
from milepost.images import Image
from milepost.trace import Message

Content = str | list[dict[str, Any]]
IMAGE_PARTS = ("image", "image_url", "input_image")
"""The types that transformers and Anthropic, and OpenAI's two dialects, give such a part."""
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""What datasets and chat templates call a reply's reasoning."""
_SOURCE_KEYS = ("image", "image_url", "source", "url", "bytes", "data", "base64", "path")


def content_of(pieces: Iterable[object], separator: str = "") -> Content:
    """Neighbouring texts are joined by `separator`. All else stands for an image."""
    parts: list[dict[str, Any]] = []
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        if not is_text:
            parts += [{"type": "image", "image": image} for image in run]
        elif text := separator.join(map(str, run)):
            parts.append({"type": "text", "text": text})
    return parts if any("image" in part for part in parts) else "".join(part["text"] for part in parts)


def pieces_of(content: Content | None) -> list[str | Image]:
    if not isinstance(content, list):
        return [content] if content else []
    return [part[part["type"]] for part in content]


def text_of(content: Content | None) -> str:
    """For a reader."""
    return "".join(piece if isinstance(piece, str) else "[image]" for piece in pieces_of(content))


def images_in(messages: Iterable[Message]) -> list[Image]:
    pieces = (piece for message in messages for piece in pieces_of(message.get("content")))
    return [piece for piece in pieces if isinstance(piece, Image)]


def with_images_as(write: Callable[[Image], dict[str, Any]], message: Message) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": [write(image) if (image := _image_in(part)) else part for part in parts]}


def _image_in(part: object) -> Image | None:
    """A user's own messages may hold parts of any form."""
    return image if isinstance(part, dict) and isinstance(image := part.get("image"), Image) else None


def openai_part(image: Image) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": image.url}}


def is_image(value: object) -> bool:
    """Whether it is a part that stands for an image, or an image itself."""
    if isinstance(value, Mapping):
        return value.get("type") in IMAGE_PARTS
    pillow = sys.modules.get("PIL.Image")
    return isinstance(value, Image) or (pillow is not None and isinstance(value, pillow.Image))


def misplaced_images(message: Mapping[str, Any]) -> str | None:
    """A complaint if it has some where no dialect looks, as Ollama's and Qwen's own clients put them."""
    content = message.get("content")
    parts = (
        [p for p in content if isinstance(p, Mapping) and not is_image(p)]
        if isinstance(content, list | tuple)
        else []
    )
    keys = (key for owner in (message, *parts) for key in ("image", "images", "image_url") if owner.get(key))
    key = next(keys, None)
    return (
        key
        and f'{key!r} would be ignored there. Give each image as a part: {{"type": "image", "image": ...}}'
    )


def source_of(part: object) -> object:
    """What a part or cell holds of its image, however that is wrapped. None if it only marks a place."""
    while isinstance(part, Mapping):
        part = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    return part


def read_image(source: object) -> Image:
    """A text is never taken for a path here, since it may come from inside a sandbox. Raises BadImage."""
    match source:
        case Image():
            return source
        case bytes() | bytearray():
            return Image.from_bytes(bytes(source))
        case Path():
            return Image.from_file(source)
        case str() if source.startswith(("http://", "https://", "file:")):
            raise BadImage(f"{source[:100]!r} is an address, and no image is fetched. Give the image itself")
        case str():
            return Image.from_base64(source)
        case _ if is_image(source):
            return Image.from_pil(source)  # type: ignore[arg-type]
    raise BadImage(f"an image is given as {type(source).__name__}. Give a data URL")
