"""A model's chat template, fed messages in whichever form it turns out to take."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from milepost.content import REASONING_KEYS, content_of, pieces_of
from milepost.errors import BadImage, BadRequest
from milepost.images import Image, check_total_bytes
from milepost.models.vision.processor import TEXT_ONLY, Encoded, NoImages, Vision
from milepost.sessions.chat import Tool
from milepost.sessions.contents import IMAGE_MARK, Contents
from milepost.trace import Message

MARK = f"Mark{secrets.token_hex(8)}"
"""Put in a message to see where, or whether, a template writes it. No real message can hold it."""
PROBE_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "Any text."}},
            "required": ["text"],
        },
    },
}


class _CallForm(NamedTuple):
    """How a template wants a message that calls tools."""

    parsed_arguments: bool
    no_content: str | None


_CALL_FORMS = [_CallForm(parsed, empty) for empty in ("", None) for parsed in (True, False)]


def call_of(name: str, arguments: Mapping[str, Any], call_id: str = "probecall") -> dict[str, Any]:
    text = json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, variables: Mapping[str, Any] | None = None, vision: Vision = TEXT_ONLY
    ) -> None:
        self.tokenizer, self.vision = tokenizer, vision
        self._contents = Contents(self._run, vision)
        # Some templates write the date, which must not change under a conversation.
        self._variables = {"strftime_now": datetime.now().strftime, **(variables or {})}

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), generation_prompt: bool = True
    ) -> str:
        """Takes OpenAI's form, where arguments are a string. Raises BadRequest if the template refuses."""
        if tools and not self.takes_tools:
            messages, tools = _with_tools_in_system(messages, tools), ()
        try:
            return self._apply([_adapted(m, self._call_form) for m in messages], tools, generation_prompt)
        except BadRequest:
            if not any(message.get("reasoning_content") for message in messages):
                raise
        # gpt-oss can write reasoning, text and a call in one reply, but its template takes only two of them.
        return self.render([m | {"reasoning_content": None} for m in messages], tools, generation_prompt)

    def render_as_given(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        """For a data file's, which may be written for this very template. Raises whatever that does."""
        return self._contents.render(list(messages), tools, True)

    def encode(self, text: str, images: Sequence[Image], add_special: bool = False) -> Encoded:
        """Of what was rendered from messages with these images. Raises BadImage."""
        if not images:
            ids = self.tokenizer(text, add_special_tokens=add_special, verbose=False)["input_ids"]
            return Encoded(np.array(ids, dtype=np.int32))
        if isinstance(self.vision, NoImages):
            self.vision.refuse()
        if len(pieces := text.split(IMAGE_MARK)) != len(images) + 1:
            raise BadImage(
                f"the model's chat template writes {len(pieces) - 1} images for {len(images)}. "
                "Put them in a user's message"
            )
        check_total_bytes(images)
        return self.vision.encode(pieces, images, add_special)

    @cached_property
    def takes_tools(self) -> bool:
        try:
            return "probe_tool" in self._apply([{"role": "user", "content": "?"}], [PROBE_TOOL], True)
        except BadRequest:
            return False

    @property
    def writes_calls(self) -> bool:
        return self._call_form is not None

    @cached_property
    def _call_form(self) -> _CallForm | None:
        """In the wrong form, a template raises, leaves the call out, escapes it twice or prints Python."""
        call = {"role": "assistant", "content": "", "tool_calls": [call_of("probe_tool", {"text": MARK})]}
        for form in _CALL_FORMS:
            try:
                text = self._apply(
                    [{"role": "user", "content": "?"}, _adapted(call, form)], [PROBE_TOOL], False
                )
            except BadRequest:
                continue
            if MARK in text and f"{{'text': '{MARK}'}}" not in text and f'\\"{MARK}' not in text:
                return form
        return None

    def _apply(self, messages: list[Message], tools: Sequence[Tool], generation_prompt: bool) -> str:
        try:
            return self._contents.render(messages, tools, generation_prompt)
        except BadImage as error:
            raise BadRequest(f"messages: {error}.") from error
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRequest(f"messages: the model's chat template refuses them: {error}") from error

    def _run(self, messages: list[Message], tools: Sequence[Tool], generation_prompt: bool) -> str:
        text: str = self.tokenizer.apply_chat_template(
            messages,
            tools=list(tools) or None,
            add_generation_prompt=generation_prompt,
            tokenize=False,
            **self._variables,
        )
        return text


def _with_tools_in_system(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """DeepSeek's templates write calls, but leave it to the system prompt to say which tools there are."""
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system = [messages[0]["content"]] if messages[0]["role"] == "system" else []
    pieces = [piece for own in system for piece in pieces_of(own) or [""]]
    content = content_of([*pieces, f"You can call these tools:\n{schemas}"], "\n\n")
    return [{"role": "system", "content": content}, *messages[len(system) :]]


def _adapted(message: Message, form: _CallForm | None) -> Message:
    message = dict(message)
    if reasoning := message.pop("reasoning_content", None):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    content = message["content"] = message.get("content") or ""
    if not (calls := message.pop("tool_calls", None)):
        return message
    if form is None:  # The model should still see what it called.
        listed = [_with_parsed_arguments(call)["function"] for call in calls]
        return message | {"content": content + json.dumps(listed, ensure_ascii=False)}
    calls = [_with_parsed_arguments(call) for call in calls] if form.parsed_arguments else calls
    return message | {"content": content if form.no_content == "" else None, "tool_calls": calls}


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
