"""The built-in agent loop, whose tools are plain Python functions."""

from __future__ import annotations

import functools
import inspect
import itertools
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from milepost.content import Content
from milepost.errors import BadRequest, InputError, LimitReached, SandboxError, UnfitImage
from milepost.runtime.threads import call_user
from milepost.tasks.tool_results import content_of_result
from milepost.trace import Message

if TYPE_CHECKING:
    from milepost.tasks.session import Session


async def run_tools(
    session: Session, messages: Sequence[Message], tools: Sequence[Callable[..., object]]
) -> list[Message]:
    """Runs the model's calls, in order, until it replies without one or a limit is reached.

    Returns the whole conversation. A tool may be plain or async; its name, docstring and type hints describe
    it. A malformed call, and whatever a tool raises, go back to the model as text. A tool may return
    images, alone or among other values.
    """
    functions = {function.name: function for function in map(_Function, tools)}
    if len(functions) < len(tools):
        raise ValueError("two tools have the same name")
    messages, schemas = list(messages), [function.schema for function in functions.values()]
    while True:
        try:
            reply = await session.chat(messages, schemas)
        except LimitReached:
            return messages
        except BadRequest as error:
            if not isinstance(error.__cause__, UnfitImage) or not _withdraw_images(messages, error.__cause__):
                raise
            continue
        messages.append(reply)
        if reply.malformed_call:
            messages.append({"role": "user", "content": f"Error: {reply.malformed_call}"})
        elif "tool_calls" not in reply:
            return messages
        for call in reply.get("tool_calls", ()):
            name = call["function"]["name"]
            if name in functions:
                result = await functions[name].call(json.loads(call["function"]["arguments"]))
            else:
                result = f"Error: there is no tool {name!r}. The tools are: {', '.join(functions)}."
            messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": result})


def _withdraw_images(messages: list[Message], reason: UnfitImage) -> bool:
    """From the newest results, whose sizes the model may have chosen. Returns whether they had any."""
    newest = itertools.takewhile(lambda n: messages[n]["role"] == "tool", reversed(range(len(messages))))
    pictured = [n for n in newest if isinstance(messages[n]["content"], list)]
    for n in pictured:
        messages[n] = messages[n] | {"content": f"Error: {reason}"}
    return bool(pictured)


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class _Function:
    def __init__(self, function: Callable[..., object]) -> None:
        described = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(described, "__name__", type(described).__name__)
        self._function, bound = function, getattr(function, "keywords", {})
        parameters = [
            parameter
            for parameter in inspect.signature(function, eval_str=True).parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and parameter.name not in bound
        ]
        # Under aliases, since a parameter may be called `schema`, which a model's field may not.
        self._names = {f"field_{index}": parameter.name for index, parameter in enumerate(parameters)}
        fields: dict[str, Any] = dict(zip(self._names, map(_field, parameters), strict=True))
        settings = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        self._arguments = create_model(self.name, __config__=settings, **fields)
        schema = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        del schema["title"], schema["additionalProperties"]
        description = {
            "name": self.name,
            "description": inspect.getdoc(described) or "",
            "parameters": schema,
        }
        self.schema = {"type": "function", "function": description}

    async def call(self, arguments: dict[str, Any]) -> Content:
        try:
            valid = self._arguments.model_validate(arguments)
        except ValidationError as error:
            problems = (
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()
            )
            return f"Error: {'; '.join(problems)}"
        try:
            result = await call_user(self._function, **{self._names[field]: value for field, value in valid})
            return content_of_result(result)
        except (SandboxError, LimitReached, InputError):
            raise
        except (Exception, SystemExit) as error:
            return f"Error: {type(error).__name__}: {error}"


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    return kind, Field(
        ... if parameter.default is parameter.empty else parameter.default, alias=parameter.name
    )
