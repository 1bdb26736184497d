"""A written conversation as a trace: each reply after the very ids that the model would be given for it."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from milepost.content import images_in
from milepost.data import Dataset, Skipped
from milepost.errors import BadRequest
from milepost.images import Images
from milepost.models.vision.processor import Encoded
from milepost.sessions.chat import Tool
from milepost.sessions.joining import Joiner
from milepost.sessions.messages import checked_messages, checked_tools
from milepost.sessions.prompts import naming_the_row, raw_text
from milepost.sessions.template import MARK, ChatTemplate
from milepost.token_tree import TokenTree
from milepost.trace import Episode, Example, Ints, Message, Sampled, Trace, Turn


class Unlearnable(Exception):
    """Skips a row. The message is a constant phrase, since rows are counted by it."""


class _Reply(NamedTuple):
    context: Ints
    images: Images
    tokens: Ints


def encode_demonstrations(
    dataset: Dataset, demonstrator: "Demonstrator", context_tokens: int
) -> tuple[list[Episode], list[Skipped]]:
    """Those that can be learnt whole, and the rest."""
    episodes, skipped = [], []
    for example in dataset.examples:
        with naming_the_row(dataset.path, example):
            try:
                episode = demonstrator.episode(example)
                if episode.trace.longest_sequence > context_tokens:
                    raise Unlearnable(f"longer than the context of {context_tokens} tokens")
                episodes.append(episode)
            except Unlearnable as reason:
                skipped.append(Skipped(example.where, str(reason)))
    return episodes, skipped


class Demonstrator:
    def __init__(self, template: ChatTemplate, is_templated: bool, stop_tokens: Collection[int]) -> None:
        self._template, self._is_templated = template, is_templated
        self._joiner, self._tokenizer = Joiner(template, stop_tokens), template.tokenizer
        self._stop_tokens = sorted(stop_tokens)
        added = self._tokenizer.added_tokens_decoder
        self._stop_texts = [str(added[token]) for token in self._stop_tokens if token in added]

    def episode(self, example: Example) -> Episode:
        """Raises Unlearnable, or ValueError for what is wrong with more than one row.

        Turns share their ids as far as the template lets them. One that drops earlier reasoning branches.
        """
        given = [*example.messages, *example.metadata.get("reference_reply", ())]
        messages, tools = checked_messages(given), checked_tools(example.tools or ())
        tree, nodes, turns, start = TokenTree(), [], list[Turn](), 0
        for index, message in enumerate(messages):
            if index and given[index].get("weight", 1) and _says_something(message):
                reply = self._reply(messages[:index], message, tools)
                context = tree.add_given(tree.root, reply.context, images=reply.images, through_sampled=True)
                nodes.append(
                    tree.add_sampled(context, reply.tokens, _never_sampled(len(reply.tokens)), len(turns))
                )
                turns.append(Turn(messages[start : index + 1], len(turns) - 1 if turns else None))
                start = index + 1
        if not turns:
            raise Unlearnable("no reply to learn")
        trace = Trace(tuple(tree.freeze(node for node in nodes if not node.children)))
        return Episode(example.full_id, example, trace, turns[-1].text, "stop", turns=turns)

    def _reply(self, history: list[Message], message: Message, tools: Sequence[Tool]) -> _Reply:
        """Up to and with the token that ends it."""
        content = message["content"]
        for stop in self._stop_texts:  # Or it would be learnt twice.
            content = content.removesuffix(stop)
        message = message | {"content": content}
        if self._is_templated:
            before, after = self._rendered(history, message, tools)
        else:
            before = raw_text(history, tools, self._tokenizer)
            _check_is_written(message, content)
            after = before + content
        images = images_in(history)
        context, whole = (
            self._template.encode(text, images, not self._is_templated) for text in (before, after)
        )
        reply = after[len(before) :] if after.startswith(before) else None
        context, tokens = self._split(context, whole.tokens, reply)
        return _Reply(*context, self._ended(tokens, message))

    def _rendered(self, history: list[Message], message: Message, tools: Sequence[Tool]) -> tuple[str, str]:
        """The text that asks for the reply, and the text with it."""
        self._joiner.check_roles(history)
        render, content = (
            partial(self._template.render, tools=tools, generation_prompt=False),
            message["content"],
        )
        before, after = self._template.render(history, tools), render([*history, message])
        start = len(before) if after.startswith(before) else _common_length(before, render(history))
        if "</think>" in content and not _holds(after[start:], content):
            # R1's template cuts reasoning from every reply, since it was written for history alone.
            after = render([*history, message | {"content": MARK}]).replace(MARK, content)
        if _common_length(before, after) < start:
            raise Unlearnable("the chat template rewrites the conversation once it is answered")
        _check_is_written(message, after[start:])
        return before, after

    def _split(self, context: Encoded, whole: Ints, reply: str | None) -> tuple[Encoded, Ints]:
        length = min(len(context.tokens), len(whole))
        common = int(np.append(context.tokens[:length] != whole[:length], True).argmax())
        if common == len(context.tokens) or reply is None:
            # A cue such as "<think>" that the reply lacks is no part of its context.
            return context._replace(tokens=whole[:common]), whole[common:]
        return context, self._joiner.in_mid_text(reply)  # A token spans the two, which no model could draw.

    def _ended(self, tokens: Ints, message: Message) -> Ints:
        spelt = sum(map(json.dumps(message, ensure_ascii=False).count, self._stop_texts))
        if len(ends := np.flatnonzero(np.isin(tokens, self._stop_tokens))[spelt:]):
            return tokens[: ends[0] + 1]
        end = self._joiner.end_token(has_calls="tool_calls" in message) if self._is_templated else None
        return np.append(tokens, np.int32(self._end_of_text if end is None else end))

    @cached_property
    def _end_of_text(self) -> int:
        """Raises BadRequest if the template closes a reply with a token that stops nothing."""
        if self._is_templated:
            probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
            closing = self._template.encode(self._template.render(probe, (), False).partition(MARK)[2], ())
            for token in closing.tokens.tolist():
                if added := self._tokenizer.added_tokens_decoder.get(token):
                    raise BadRequest(
                        f"the chat template ends a reply with {added}, which does not stop this model. "
                        f"Set rollout.stop_token_ids = [{token}], which its export then keeps."
                    )
        if self._tokenizer.eos_token_id is None:
            raise BadRequest("the model's tokenizer has no end token. Give it one.")
        return int(self._tokenizer.eos_token_id)


def _check_is_written(message: Message, text: str) -> None:
    names = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
    parts = {
        "reasoning, which can go in its content instead": _holds(text, message.get("reasoning_content", "")),
        "text": _holds(text, message["content"]),
        "calls": all(
            len(re.findall(rf"(?<!\w){re.escape(name)}(?!\w)", text)) >= n for name, n in names.items()
        ),
    }
    for part, is_written in parts.items():
        if not is_written:
            raise Unlearnable(f"the chat template leaves out some of a reply's {part}")


def _holds(text: str, written: str) -> bool:
    """A template may trim it, and space its reasoning's tags in its own way."""
    return all(piece.strip() in text for piece in re.split("</?think>", written))


def _says_something(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or "tool_calls" in message)


def _common_length(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


def _never_sampled(tokens: int) -> Sampled:
    """Its arrays take no memory."""
    versions = np.broadcast_to(np.int32(-1), tokens)
    return Sampled(np.broadcast_to(np.float32("nan"), tokens), versions, versions, 1.0)
