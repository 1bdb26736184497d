"""Examples become token ids once, here. Engine, trainer and evaluation all use those ids."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from milepost.config import DataConfig
from milepost.content import images_in, pieces_of
from milepost.data import Dataset, Skipped
from milepost.errors import BadImage, InputError
from milepost.images import Images
from milepost.models.vision.processor import TEXT_ONLY, Encoded, ImageProcessor, Vision
from milepost.sessions.chat import Tool
from milepost.sessions.contents import IMAGE_MARK
from milepost.sessions.template import ChatTemplate
from milepost.trace import Example, Ints, Message

_EXAMPLES_PER_CALL = 1024


@dataclass(frozen=True, eq=False)
class Prompt:
    example: Example
    tokens: Ints
    images: Images = ()


def uses_template(tokenizer: Any, config: DataConfig) -> bool:
    templated = config.apply_chat_template and bool(tokenizer.chat_template)
    for name in config.chat_template_args:
        if not templated or not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)):
            raise InputError(f"data.chat_template_args: no chat template in use reads {name!r}. Remove it.")
    return templated


def encode_prompts(
    dataset: Dataset, tokenizer: Any, config: DataConfig, context_tokens: int, vision: Vision = TEXT_ONLY
) -> tuple[list[Prompt], list[Skipped]]:
    """The prompts that leave room for a reply, and the rest."""
    templated = uses_template(tokenizer, config)
    template, prompts, skipped = ChatTemplate(tokenizer, config.chat_template_args, vision), [], []
    examples = iter(dataset.examples)
    while batch := list(itertools.islice(examples, _EXAMPLES_PER_CALL)):
        for prompt in _encode(batch, template, templated, dataset.path):
            if not len(prompt.tokens):
                skipped.append(Skipped(prompt.example.where, "the prompt has no tokens"))
            elif len(prompt.tokens) >= context_tokens:
                reason = f"the prompt fills the context of {context_tokens} tokens"
                skipped.append(Skipped(prompt.example.where, reason))
            else:
                prompts.append(prompt)
    return prompts, skipped


def _encode(batch: list[Example], template: ChatTemplate, templated: bool, path: Path) -> Iterator[Prompt]:
    texts, images = [], [images_in(example.messages) for example in batch]
    for example in batch:
        with naming_the_row(path, example):
            texts.append(
                template.render_as_given(example.messages, example.tools or ())
                if templated
                else raw_text(example.messages, example.tools or (), template.tokenizer)
            )
            # Half a character, in a tool say, would fail the whole batch in the tokenizer.
            texts[-1].encode()
    if isinstance(template.vision, ImageProcessor):
        template.vision.measure(itertools.chain(*images))
    # A template writes its own special tokens. Adding the tokenizer's would double the BOS.
    encoded = template.tokenizer(texts, add_special_tokens=not templated, verbose=False)["input_ids"]
    for example, text, own, ids in zip(batch, texts, images, encoded, strict=True):
        with naming_the_row(path, example):
            tokens = template.encode(text, own, not templated) if own else Encoded(np.array(ids, np.int32))
        yield Prompt(example, *tokens)


@contextmanager
def naming_the_row(path: Path, example: Example) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise InputError(f"{path}, {example.where}: {error}.") from error
    except Exception as error:  # A template is a program, and may raise anything.
        raise InputError(f"{path}, {example.where}: cannot render this prompt: {error}") from error


def raw_text(messages: Sequence[Message], tools: Sequence[Tool], tokenizer: Any) -> str:
    pieces = pieces_of(messages[0].get("content"))
    text = "".join(piece if isinstance(piece, str) else IMAGE_MARK for piece in pieces)
    if len(messages) > 1 or tools:
        raise ValueError(
            "without a chat template, a prompt is one text. Give text, or use a model with a template."
        )
    adds_bos = tokenizer.bos_token and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    return text.removeprefix(tokenizer.bos_token) if adds_bos else text
