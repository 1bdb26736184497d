"""A user's file to Examples."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from milepost.data.columns import CAPTION_NAMES, IMAGE_NAMES, PROMPT_NAMES, Columns
from milepost.data.demonstrations import as_conversations
from milepost.data.formats import read_rows
from milepost.data.images import (
    has_marker,
    may_be_an_image,
    read_images,
    sources_in,
    spells_an_image,
    with_images,
)
from milepost.data.prompts import asks_nothing, read_messages, split_reply
from milepost.data.row import Row, fold, is_empty
from milepost.data.skipped import Skipped, describe_skipped
from milepost.data.tools import read_tools
from milepost.errors import InputError
from milepost.trace import Example, Message

_FOLDER_LISTINGS = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_Conversation = tuple[list[Message], list[Message]]


@dataclass(frozen=True)
class Dataset:
    path: Path
    examples: list[Example]
    skipped: list[Skipped]
    label_key: str | None
    """Where the labels came from. None when the file has none."""
    columns: list[str]
    image_key: str | None = None


def read_examples(
    path: Path,
    *,
    prompt_key: str | None = None,
    label_key: str | None = None,
    image_key: str | None = None,
    demonstrations: bool = False,
    captions: bool = False,
) -> Dataset:
    """Read a file of any supported format. The result holds at least one example.

    Of `demonstrations`, the last replies are in each example's `reference_reply`, whichever column held them.
    `captions` are a diffusion model's prompts, which come in some further forms.
    """
    if captions:  # An image folder, as Hugging Face's datasets lays one out.
        path = next((path / name for name in _FOLDER_LISTINGS if (path / name).is_file()), path)
    try:
        rows = read_rows(path, _header_names(prompt_key, captions), takes_lines=captions)
        if captions:
            prompt_key, image_key = _caption_keys(Columns(rows), prompt_key, label_key, image_key)
        if demonstrations:
            rows, prompt_key, completion_key = as_conversations(rows, prompt_key, label_key)
            dataset = replace(
                _interpret(path, rows, prompt_key, "", image_key, captions),
                label_key=completion_key or prompt_key,
            )
        else:
            dataset = _interpret(path, rows, prompt_key, label_key, image_key, captions)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not dataset.examples:
        raise InputError(
            f"{describe_skipped(path, dataset.skipped)} That leaves none. "
            "Fill in or remove the empty column, or set prompt_key or label_key to another."
        )
    return dataset


def _caption_keys(
    columns: Columns, prompt_key: str | None, label_key: str | None, image_key: str | None
) -> tuple[str, str | None]:
    """`file_name` is what Hugging Face's image folders call the images' column."""
    if image_key is None and not any(columns.find(name) for rank in IMAGE_NAMES for name in rank):
        image_key = columns.find("file_name")
    return columns.prompt_key(prompt_key, label_key=label_key, ranking=CAPTION_NAMES), image_key


def _header_names(prompt_key: str | None, captions: bool) -> set[str]:
    if prompt_key is None:
        return {name for rank in (CAPTION_NAMES if captions else PROMPT_NAMES) for name in rank}
    return {fold(prompt_key), fold(prompt_key).partition(".")[0]}


def _interpret(
    path: Path,
    rows: list[Row],
    prompt_key: str | None,
    label_key: str | None,
    image_key: str | None,
    captions: bool,
) -> Dataset:
    columns, folder = Columns(rows), path if path.is_dir() else path.parent
    prompt_key = columns.prompt_key(prompt_key, label_key=label_key)
    label_key = columns.label_key(label_key, prompt_key=prompt_key)
    tools_key = columns.find("tools") if label_key != "tools" else None

    conversations = [split_reply(row.read(prompt_key, read_messages)) for row in rows]
    image_key = _image_key(columns, image_key, prompt_key, conversations, folder)
    if image_key:
        conversations = [
            (row.read(image_key, partial(_with_cell, prompt)), reply)
            for row, (prompt, reply) in zip(rows, conversations, strict=True)
        ]
    if label_key is None and all(reply for prompt, reply in conversations if prompt):
        label_key, labels = prompt_key, [_reply_as_label(reply) for _, reply in conversations]
    else:
        labels = [row.get(label_key) if label_key else None for row in rows]

    kept, skipped = [], []
    for position, (row, (prompt, _), label) in enumerate(zip(rows, conversations, labels, strict=True)):
        if asks_nothing(prompt):
            skipped.append(Skipped(row.where, "empty prompt"))
        elif label_key and is_empty(label):
            skipped.append(Skipped(row.where, "empty label"))
        else:
            kept.append(position)

    examples = []
    for position, example_id in zip(kept, columns.ids(kept), strict=True):
        row, (prompt, reply) = rows[position], conversations[position]
        tools = row.read(tools_key, read_tools) if tools_key else None
        metadata = {
            key: cell
            for key, cell in row.cells.items()
            if key not in (prompt_key, label_key, tools_key, image_key)
        }
        if reply:
            metadata["reference_reply"] = reply
        examples.append(Example(example_id, prompt, labels[position], tools, metadata, row.where))
    read_images([(example.where, example.messages) for example in examples], folder, are_needed=captions)
    return Dataset(path, examples, skipped, label_key, columns.names, image_key)


def _image_key(
    columns: Columns, given: str | None, prompt_key: str, conversations: list[_Conversation], folder: Path
) -> str | None:
    key = columns.image_key(given, lambda cell: any(may_be_an_image(s, folder) for s in sources_in(cell)))
    if key is None and given is None and any(has_marker(prompt) for prompt, _ in conversations):
        for name in columns.names:
            if name != prompt_key and columns.any_cell(
                name, lambda c: any(map(spells_an_image, sources_in(c)))
            ):
                raise InputError(
                    f"the prompts have places for images, which {name!r} seems to hold. "
                    'Set image_key to it, or to "" for none.'
                )
    return key


def _with_cell(prompt: list[Message], cell: Any) -> list[Message]:
    """An image makes up for no question, which has more likely been lost than left out."""
    return prompt if asks_nothing(prompt) else with_images(prompt, sources_in(cell))


def _reply_as_label(reply: list[Message]) -> Any:
    return (reply[-1].get("tool_calls") or reply[-1]["content"]) if reply else None
