"""Examples become token ids once, here. Engine, trainer and evaluation all use those ids."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from milepost.config import DataConfig
from milepost.data import Dataset, Skipped
from milepost.errors import InputError
from milepost.trace import Example, Ints

_EXAMPLES_PER_CALL = 1024


@dataclass(frozen=True, eq=False)
class Prompt:
    example: Example
    tokens: Ints


def encode_prompts(
    dataset: Dataset, tokenizer: Any, config: DataConfig, context_tokens: int
) -> tuple[list[Prompt], list[Skipped]]:
    """The prompts that leave room for a reply, and the rest."""
    templated = config.chat_template and bool(tokenizer.chat_template)
    for name in config.chat_template_args:
        if not templated or not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)):
            raise InputError(f"data.chat_template_args: no chat template in use reads {name!r}. Remove it.")

    prompts, skipped = [], []
    examples = iter(dataset.examples)
    while batch := list(itertools.islice(examples, _EXAMPLES_PER_CALL)):
        texts = []
        for example in batch:
            try:
                texts.append(
                    _render(example, tokenizer, config) if templated else _raw_text(example, tokenizer)
                )
            except Exception as error:  # A template is a program, and may raise anything.
                raise InputError(
                    f"{dataset.path}, {example.where}: cannot render this prompt: {error}"
                ) from error
        # A template writes its own special tokens. Adding the tokenizer's would double the BOS.
        encoded = tokenizer(texts, add_special_tokens=not templated, verbose=False)["input_ids"]
        for example, tokens in zip(batch, encoded, strict=True):
            if not tokens:
                skipped.append(Skipped(example.where, "the prompt has no tokens"))
            elif len(tokens) >= context_tokens:
                skipped.append(
                    Skipped(example.where, f"the prompt fills the context of {context_tokens} tokens")
                )
            else:
                prompts.append(Prompt(example, np.array(tokens, dtype=np.int32)))
    return prompts, skipped


def _render(example: Example, tokenizer: Any, config: DataConfig) -> str:
    text: str = tokenizer.apply_chat_template(
        example.messages,
        tools=example.tools,
        add_generation_prompt=True,
        tokenize=False,
        **config.chat_template_args,
    )
    return text


def _raw_text(example: Example, tokenizer: Any) -> str:
    text = example.messages[0].get("content")
    if len(example.messages) > 1 or example.tools or not isinstance(text, str):
        raise ValueError(
            "without a chat template, a prompt is one text. Give text, or use a model with a template."
        )
    adds_bos = tokenizer.bos_token and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    return text.removeprefix(tokenizer.bos_token) if adds_bos else text
