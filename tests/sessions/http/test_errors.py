import json
from contextlib import closing

import anthropic
import openai
import pytest

from milepost.errors import BadRequest, ContextFull, LimitReached
from milepost.sessions.http import wire
from tests.sessions.http.stand_ins import QUESTION, post, send

ROUTES = ["chat/completions", "responses", "messages"]
VALID = {"messages": [QUESTION], "input": [QUESTION]}


@pytest.fixture(params=ROUTES)
def dialect(request, connect):
    """The client's package, and a function that asks with it."""
    package = anthropic if request.param == "messages" else openai

    def ask(stream=False, **credentials):
        client = connect(anthropic.Anthropic if package is anthropic else openai.OpenAI, **credentials)
        if request.param == "responses":
            return client.responses.create(model="m", input="Weather?", stream=stream)
        resource = client.messages if package is anthropic else client.chat.completions
        return resource.create(model="m", max_tokens=9, messages=[QUESTION], stream=stream)

    return package, ask


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "class_name", "words", "code"),
    [
        (BadRequest("No such role."), "BadRequestError", "No such role.", None),
        (LimitReached("No turns left."), "BadRequestError", "No turns left.", "episode_limit_reached"),
        (ContextFull(12, 10), "BadRequestError", "12 tokens", "context_length_exceeded"),
        (ValueError("broken"), "InternalServerError", "ValueError: broken", None),
        (ConnectionResetError("engine"), "InternalServerError", "ConnectionResetError: engine", None),
    ],
)
def test_an_endpoints_error_arrives_once_and_quietly(
    dialect, endpoint, capfd, caplog, stream, error, class_name, words, code
):
    package, ask = dialect
    endpoint.error = error
    with pytest.raises(getattr(package, class_name), match=words) as caught:
        ask(stream)
    assert caught.value.response.json()["error"]["code"] == code
    assert len(endpoint.chats) == 1
    assert (capfd.readouterr().err, caplog.text) == ("", "")


def test_a_full_context_is_in_each_dialects_own_words(gpt, claude, endpoint):
    endpoint.error = ContextFull(12, 10)
    with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 10") as caught:
        gpt.responses.create(model="m", input="Weather?")
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(
        anthropic.BadRequestError, match="prompt is too long: 12 tokens > 10 maximum"
    ) as caught:
        claude.messages.count_tokens(model="m", messages=[QUESTION])
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_a_wrong_key(dialect, endpoint):
    package, ask = dialect
    with pytest.raises(package.AuthenticationError):
        ask(api_key="wrong")
    assert endpoint.chats == []


def test_a_removed_session(dialect, running, address):
    package, ask = dialect
    running.server.remove(address)
    with pytest.raises(package.NotFoundError) as caught:
        ask()
    assert caught.value.response.headers["x-should-retry"] == "false"


def test_odd_headers_and_routes(address):
    assert post(address, "responses", VALID, {"x-api-key": ""})[0] == 401
    assert post(address, "responses", VALID, {"x-api-key": "é"})[0] == 401
    assert post(address, "responses", VALID, {"Authorization": "Bearer for-another-service"})[0] == 200
    assert post(address, "responses", VALID, {"Idempotency-Key": "é"})[0] == 400
    assert post(address, "embeddings", VALID)[0] == 404


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


REFUSED = {
    "chat/completions": [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format.type"),
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].function.name"),
        ({"messages": user({"type": "image_url"})}, "messages[0].content[0].type"),
        ({"messages": user({"type": "input_audio"})}, "messages[0].content[0].type"),
        ({"messages": None}, "messages"),
        ({"messages": ["Hi."]}, "messages"),
        ({"messages": [{"role": "tool", "content": "Rain."}]}, "messages[0].tool_call_id"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": [1]}, "stop"),
    ],
    "responses": [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.type"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"input": user({"type": "input_file"})}, "input[0].content[0].type"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type"),
        ({"input": [{"id": "msg_unknown"}]}, "input[0].id"),
    ],
    "messages": [
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.type"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"mcp_servers": [{"name": "m"}]}, "mcp_servers"),
        (
            {"messages": user({"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]})},
            "messages[0].content[0].content[0].type",
        ),
    ],
}


@pytest.mark.parametrize(("route", "change", "key"), [(r, *case) for r in REFUSED for case in REFUSED[r]])
def test_a_refusal_names_the_field(address, endpoint, route, change, key):
    status, answer = post(address, route, VALID | change)
    assert (status, answer["error"]["message"].split()[0], endpoint.chats) == (400, key, [])


def nested(depth):
    return json.dumps(VALID).removesuffix("}") + ', "extra": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


MALFORMED = {
    "nothing": b"",
    "cut short": b'{"messages": [',
    "not an object": b"[]",
    "not UTF-8": b'{"input": "\xff"}',
    "NaN": VALID | {"temperature": float("nan")},
    "a number that overflows to infinity": json.dumps(VALID | {"temperature": 0.5}).replace("0.5", "1e999"),
    "endless number": b'{"max_tokens": ' + b"9" * 100_000 + b"}",
    "deep": nested(100_000),
}


@pytest.mark.parametrize("body", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_body(address, body):
    status, answer = post(address, "chat/completions", body)
    assert status == 400
    assert answer["error"]["message"].startswith("The body must be")


def test_the_stated_depth(address):
    assert [post(address, "responses", nested(depth))[0] for depth in (200, 202)] == [200, 400]


def test_a_large_body_is_refused_before_it_is_sent(address):
    assert post(address, "responses", b"", {"Content-Length": str(64 * 2**20 + 1)})[0] == 413


def test_a_large_body_of_unstated_size(address, monkeypatch):
    monkeypatch.setattr(wire, "MAX_BODY_BYTES", 1000)
    assert post(address, "responses", iter([b" " * 600] * 2))[0] == 413


def test_malformed_http_stays_off_the_terminal(address, capfd, caplog):
    with closing(send(address, "responses", b"", {"Content-Length": "many"})) as connection:
        assert connection.getresponse().status == 400
    assert (capfd.readouterr().err, caplog.text) == ("", "")
