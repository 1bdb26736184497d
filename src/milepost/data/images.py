"""A row's images: what counts as one, where they go in its prompt, and reading them."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from milepost.content import content_of, pieces_of, read_image, source_of
from milepost.data.row import is_empty, unpack
from milepost.errors import BadImage, InputError
from milepost.images import Image
from milepost.trace import Example, Message

MARKER = "<image>"
"""Where a column's next image goes, as verl, LLaVA and LLaMA-Factory write it."""
_FILE_NAME = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|heic|avif|svg)\s*$", re.IGNORECASE)
_ENCODED = re.compile(r"\s*(data:image/|iVBORw0KGg|/9j/|(UklGR|R0lGOD|Qk|SUkq|TU0A)[\w+/=\s-]{40})")
"""A data URL, or how each format starts in base64."""
_CONTAINER_NAME = re.compile(r"[a-z0-9][\w.:/@-]{0,500}")
_ANY_MARKER = re.compile(r"<(image|video)[ _]?\d*>")
_ROWS_PER_TURN = 256
"""After a bad image, no more than these are read before it is reported."""


def sources_in(cell: Any) -> list[Any]:
    """A mapping that is filled, but under no known key, stays as it is, and is refused later."""
    items = cell if isinstance(cell := unpack(cell), list) else [cell]
    filled = (item for item in items if not isinstance(item, dict) or not all(map(is_empty, item.values())))
    return [source_of(item) or item for item in filled if not is_empty(item)]


def spells_an_image(source: Any) -> bool:
    return isinstance(source, str) and bool(_ENCODED.match(source) or _FILE_NAME.search(source[-20:]))


def may_be_an_image(source: Any, folder: Path) -> bool:
    """A sandbox's image goes by the same word."""
    if not isinstance(source, str):
        return isinstance(source, dict) and any(map(spells_an_image, source.values()))
    is_a_name = _CONTAINER_NAME.fullmatch(source.strip())
    return not is_a_name or spells_an_image(source) or os.path.isfile(folder / source.strip())


def has_marker(messages: Iterable[Message]) -> bool:
    pieces = (piece for message in messages for piece in pieces_of(message["content"]))
    return any(piece is None or (isinstance(piece, str) and MARKER in piece) for piece in pieces)


def sign_of_an_image(example: Example) -> str | None:
    """What suggests that a prompt without images has lost one."""
    texts = (message["content"] for message in example.messages)
    if marker := next(filter(None, map(_ANY_MARKER.search, texts)), None):
        return f"its prompt has {marker[0]}"
    return next((f"{key!r} seems to hold one" for key in _keys_of_images(example.metadata)), None)


def _keys_of_images(cells: dict[str, Any]) -> Iterator[str]:
    for key, cell in cells.items():
        items = cell if isinstance(cell, list) else [cell]
        if any(spells_an_image(source_of(item)) for item in items):
            yield key
        elif isinstance(cell, dict):
            yield from (f"{key}.{inner}" for inner in _keys_of_images(cell))


class Unread:
    """An image as a file gives it."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def read(self, folder: Path) -> Image:
        source = self.source
        if (
            not isinstance(source, str)
            or _ENCODED.match(source)
            or source.startswith(("http://", "https://"))
        ):
            return read_image(source)
        if "\0" in source:  # Bytes that happen to be UTF-8.
            return Image.from_bytes(source.encode())
        name = source.strip().removeprefix("file://")
        if "\\" in name and not os.path.exists(folder / name):  # Written on Windows.
            name = name.replace("\\", "/")
        return Image.from_file(folder / os.path.expanduser(name), stays=True)


def with_images(messages: list[Message], sources: Sequence[Any]) -> list[Message]:
    """They fill the parts that hold no image, or else the markers, or else open the first question."""
    contents: list[list[Any]] = [pieces_of(message["content"]) for message in messages]
    if not _count_gaps(contents):
        contents = [[part for piece in pieces for part in _split_at_markers(piece)] for pieces in contents]
    if sources and not _count_gaps(contents):
        if any(isinstance(piece, Unread) for pieces in contents for piece in pieces):
            raise InputError('the prompt holds images itself. To take only those, set image_key to "".')
        first = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
        contents[first][:0] = [None] * len(sources)
    if (gaps := _count_gaps(contents)) != len(sources):
        raise InputError(
            f"the prompt has a place for {gaps} images, and the row has {len(sources)}. "
            f"Give one {MARKER} for each, or none."
        )
    remaining = map(Unread, sources)
    return [
        message | {"content": content_of(next(remaining) if piece is None else piece for piece in pieces)}
        for message, pieces in zip(messages, contents, strict=True)
    ]


def _count_gaps(contents: list[list[Any]]) -> int:
    return sum(piece is None for pieces in contents for piece in pieces)


def _split_at_markers(piece: Any) -> list[Any]:
    if not isinstance(piece, str):
        return [piece]
    return [None if part == MARKER else part for part in re.split(f"({MARKER})", piece)]


def read_images(prompts: Sequence[tuple[str, list[Message]]], folder: Path, are_needed: bool) -> None:
    """Replaces each `Unread` in its part, on every core. Each prompt comes with its place in the file."""
    parts = [
        (where, part)
        for where, messages in prompts
        for message in messages
        if isinstance(message["content"], list)
        for part in message["content"]
        if "image" in part
    ]
    known: dict[str, Image] = {}

    def read(where: str, part: dict[str, Any]) -> None:
        if (unread := part["image"]) is None:
            raise InputError(
                f"{where}: the prompt has a place for an image, and no column holds one. "
                "Set image_key to the images' column."
            )
        try:
            key = str(unread.source)
            part["image"] = known.get(key) or known.setdefault(key, unread.read(folder))
        except (BadImage, UnicodeEncodeError) as error:  # JSON can spell half a character.
            without = 'To do without a column of images, set image_key to ""'
            remedy = "Replace the image, or remove its row" if are_needed else without
            raise InputError(f"{where}: {error}. {remedy}.") from None

    with ThreadPoolExecutor() as threads:
        for start in range(0, len(parts), _ROWS_PER_TURN):
            list(threads.map(read, *zip(*parts[start : start + _ROWS_PER_TURN], strict=True)))
