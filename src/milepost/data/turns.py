"""A written message, in any of the usual spellings, as OpenAI's. What it cannot place, it refuses."""

import itertools
import json
from typing import Any

from milepost.content import REASONING_KEYS
from milepost.data.prompts import ROLES, role_of, with_openai_keys
from milepost.data.row import is_empty, unpack
from milepost.data.tools import without_nulls
from milepost.errors import InputError

Turn = dict[str, Any]
_ROLES = dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool") | {
    "model": "assistant"
}
_WEIGHT_KEYS = ("weight", "train", "loss", "step_loss_mask")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_REPLY_KEYS = {"role", "content", "name", "tool_calls", "function_call", *REASONING_KEYS, *_WEIGHT_KEYS}


def translated(given: Turn) -> Turn:
    turn = with_openai_keys(given)
    role, content = role_of(turn.get("role")), turn.get("content")
    if role == "function_call":
        return _reply(turn | {"content": "", "function_call": content})
    if (role := _ROLES.get(role, role)) not in ROLES:
        raise InputError(f"a message has the role {turn.get('role')!r:.40}. Use {', '.join(ROLES)}.")
    if role == "assistant":
        return _reply(turn)
    if is_empty(unpack(turn.get("tool_calls"))):
        turn.pop("tool_calls", None)
    if role == "tool" and content is not None and not isinstance(content, str) and not _is_parts(content):
        turn["content"] = json.dumps(content, ensure_ascii=False)
    return turn | {"role": role}


def with_call_ids(turns: list[Turn]) -> list[Turn]:
    """Some templates need ids of nine characters, and a result's name. Results answer calls in order."""
    ids = (f"call{number:05}" for number in itertools.count())
    unanswered: dict[str, str] = {}
    for turn in turns:
        if turn["role"] == "assistant":
            for call in turn.get("tool_calls") or ():
                call["id"] = str(call["id"] or next(ids))
                unanswered[call["id"]] = call["function"]["name"]
        elif turn["role"] == "tool":
            turn["tool_call_id"] = str(turn.get("tool_call_id") or next(iter(unanswered), "") or next(ids))
            turn["name"] = unanswered.pop(turn["tool_call_id"], None) or turn.get("name")
        else:
            unanswered.clear()
    return turns


def _is_parts(content: Any) -> bool:
    kinds = ("text", "input_text", "image", "image_url", "input_image")
    return isinstance(content, list) and all(isinstance(p, dict) and p.get("type") in kinds for p in content)


def _reply(turn: Turn) -> Turn:
    weight = next((turn[key] for key in _WEIGHT_KEYS if key in turn), 1)
    if weight not in (0, 1):
        raise InputError(f"a message has the weight {weight!r:.20}. Give 1 to learn it, or 0.")
    content, thoughts = turn.get("content"), [turn[key] for key in REASONING_KEYS if turn.get(key)][:1]
    if isinstance(content, list):
        parts = [part for part in content if isinstance(part, dict) and part.get("type") in REASONING_KEYS]
        thoughts += [part.get(part["type"]) or part.get("text") or "" for part in parts]
        content = [part for part in content if part not in parts]
    calls = _calls(turn.get("tool_calls")) or _calls(turn.get("function_call"))
    unread = [key for key, value in turn.items() if key not in _REPLY_KEYS and not is_empty(value)]
    if unread and not calls and is_empty(content):
        raise InputError(
            f"a reply has no content and no tool_calls, but {unread[0]!r}. Rename or remove that."
        )
    reply = {"content": content, "reasoning_content": thoughts, "tool_calls": calls}
    return (
        turn | {key: value or None for key, value in reply.items()} | {"role": "assistant", "weight": weight}
    )


def _calls(cell: Any) -> list[Turn]:
    # Arrow gives an object every other row's keys, as nulls. Text keeps a null that was meant.
    calls = unpack(cell) if isinstance(cell, str) else without_nulls(cell)
    return [] if is_empty(calls) else list(map(_call, calls if isinstance(calls, list) else [calls]))


def _call(call: Any) -> Turn:
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and function.get("name") and isinstance(function["name"], str):
        arguments = [function[key] for key in _ARGUMENT_KEYS if key in function]
        if arguments or function.keys() <= {"name", "id", "type"}:
            own = {"name": function["name"], "arguments": arguments[0] if arguments else {}}
            return {"id": call.get("id"), "function": own}
    raise InputError('a call is not JSON such as {"name": ..., "arguments": {...}}. Fix or remove it.')
