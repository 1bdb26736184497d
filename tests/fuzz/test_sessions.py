"""Any body in a session's dialects gets strict JSON with a 200 or a 400, and never fails the episode."""

import json
from contextlib import AsyncExitStack

import aiohttp
import pytest

from milepost.sessions.codec import Codec
from milepost.sessions.desk import Desk
from milepost.sessions.http import SessionServer
from tests.fuzz.mutation import as_json, mutated_json, mutated_value, strict_json
from tests.sessions.harness import TOOLS, Harness, user
from tests.support.scripted import call
from tests.support.sighted import picture
from tests.support.templates import FAMILIES, family_tokenizer

FUNCTION, ARGUMENTS = TOOLS[0]["function"], {"a": "pear", "b": 2.5}
REPLY = f"<think>Hm.</think>Wait.{call('weigh', **ARGUMENTS)}<|im_end|>"
CALL = {"name": "weigh", "arguments": json.dumps(ARGUMENTS)}
OPENING = {"input": "Weigh it.", "tools": [{"type": "function", **FUNCTION}]}
IMAGE = picture("red", (2, 2)).url
COMMON = {"model": "policy", "temperature": 0.5, "stream": False, "tool_choice": "auto"}


def bodies(opened):
    """By route. Most go on from the response to `OPENING`."""
    result = {"type": "function_call_output", "call_id": "c", "output": "7"}
    completions = {
        "messages": [
            user([{"type": "text", "text": "Weigh it."}]),
            {"role": "assistant", "content": "Wait.", "tool_calls": [{"id": "c", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c", "name": "weigh", "content": "7"},
        ],
        "tools": TOOLS,
        "stop": ["STOP"],
        "max_tokens": 500,
        "n": 1,
        "stream_options": {"include_usage": True},
        "response_format": {"type": "text"},
    }
    thinking = {"type": "thinking", "thinking": "Hm."}
    use = {"type": "tool_use", "id": "c", "name": "weigh", "input": ARGUMENTS}
    messages = {
        "messages": [
            user("Weigh it."),
            {"role": "assistant", "content": [thinking, {"type": "text", "text": "Wait."}, use]},
            user([{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "7"}]}]),
        ],
        "tools": [
            {"name": "weigh", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
        ],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "stop_sequences": ["STOP"],
        "max_tokens": 500,
    }
    references = [{"id": item["id"]} for item in opened["output"]]
    return [
        ("chat/completions", completions),
        ("chat/completions", {"messages": [user([{"type": "image_url", "image_url": {"url": IMAGE}}])]}),
        ("responses", OPENING | {"input": [user("Weigh it."), *opened["output"], result]}),
        (
            "responses",
            OPENING | {"input": [user("Weigh it."), *references, result], "instructions": "Be brief."},
        ),
        ("responses", OPENING | {"input": [result], "previous_response_id": opened["id"]}),
        ("messages", messages),
        ("messages/count_tokens", messages | {"system": [{"type": "text", "text": "Be brief."}]}),
    ]


@pytest.fixture
def converse(run):
    """Opens a new session, sends it the requests in turn, and returns the last one's status and body."""
    stack, tokenizer = AsyncExitStack(), family_tokenizer("qwen3")
    codec = Codec(tokenizer, {}, tokenizer.convert_tokens_to_ids(list(FAMILIES["qwen3"])))

    async def start():
        server = await stack.enter_async_context(SessionServer())
        return server, await stack.enter_async_context(aiohttp.ClientSession())

    async def converse(*requests):
        session = Harness(tokenizer, FAMILIES["qwen3"], context=4096)
        address = server.add(Desk(session.draws, codec, lambda _: None))  # A new codec is slow to start.
        for route, body in requests:
            session.queue(REPLY)
            headers = {"x-api-key": address.api_key}
            async with client.post(f"{address.base_url}/{route}", data=body, headers=headers) as response:
                content = await response.read()
        server.remove(address)
        assert not session.draws.fault.done(), content
        return response.status, content

    server, client = run(start())
    yield lambda *requests: run(converse(*requests))
    run(stack.aclose())


def test_bodies(fuzz, converse):
    opening = "responses", json.dumps(OPENING).encode()
    valid = bodies(json.loads(converse(opening)[1]))
    donors = [body for _, body in valid]

    def draw(rng):
        if rng.random() < 0.1:  # They are JSON within the JSON, and have a parser of their own.
            function = CALL | {"arguments": as_json(mutated_value(rng, ARGUMENTS))}
            reply = {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}
            return "chat/completions", as_json({"messages": [user("Hi"), reply, user("And?")]}).encode()
        route, body = rng.choice(valid)
        return route, mutated_json(rng, COMMON | body | {"stream": rng.random() < 0.3}, donors)

    def check(route, body):
        status, content = converse(opening, (route, body))
        assert status in (200, 400), content
        lines = (line.removeprefix(b"data: ") for line in content.splitlines())
        answers = [strict_json(line) for line in lines if line.startswith(b"{")]
        assert ("message" in (answers[0].get("error") or {})) == (status == 400)
        return status == 200

    fuzz(draw, check, 80)
