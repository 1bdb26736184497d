"""Replies that no template would write: faulty, ambiguous, cut off or random."""

import json
import random
import re
from functools import cache

import pytest

from milepost.sessions.parsing import Call, Parsed, select_parser
from milepost.sessions.template import ChatTemplate, call_of
from tests.support.models import byte_tokenizer
from tests.support.templates import FAMILIES, declaring_tokenizer, family_tokenizer


def tools_with(properties, **root):
    parameters = {"type": "object", "properties": properties, **root}
    return [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": parameters}}]


TOOLS = tools_with(
    {"s": {"type": "string", "description": "S."}, "n": {"type": "number", "description": "N."}}
)
GOOD = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
F = Call("f", {})
ONE_OF_EACH = [
    *("qwen3", "qwen3_coder", "glm4_7", "llama3_1", "deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash"),
    *("mistral_large_4", "gptoss", "gemma4", "declared"),
]


@cache
def template_of(name):
    return ChatTemplate(family_tokenizer(name) if name in FAMILIES else declaring_tokenizer())


@cache
def parser_of(name):
    return select_parser(template_of(name))


def parse(name, text, prefix="", tools=TOOLS):
    return parser_of(name).parse(text, prefix=prefix, tools=tools)


@cache
def written_reply(name):
    """A call, from just past the generation prompt's role to the stop token."""
    question = {"role": "user", "content": "?"}
    reply = {"role": "assistant", "tool_calls": [call_of("f", {"s": "a\nb", "n": 1})]}
    prompt = template_of(name).render([question], TOOLS).removesuffix("\n").removesuffix("<think>")
    text = template_of(name).render([question, reply], TOOLS, generation_prompt=False).removeprefix(prompt)
    return re.split("|".join(map(re.escape, FAMILIES.get(name, ["</s>"]))), text)[0]


def hermes(arguments):
    return f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'


def qwen_xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def glm(**values):
    pairs = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in values.items()
    )
    return f"<tool_call>f{pairs}</tool_call>"


@pytest.mark.parametrize("name", ONE_OF_EACH[:-1])
@pytest.mark.parametrize("text", ["", " \n", "\n  Hello <think>a</think> [1] </tool_call>\r\n\n"])
def test_plain_text_comes_back_exactly(name, text):
    assert parse(name, text) == Parsed(text)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_without_tools_a_call_stays_text(name):
    text = written_reply(name).rpartition("</think>")[2].lstrip("\n")
    assert parse(name, text).calls == (Call("f", {"s": "a\nb", "n": 1}),)
    assert parse(name, text, tools=()) == Parsed(text)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_cut_off_call_is_never_read_as_a_different_one(name):
    text = written_reply(name)
    assert {str(parse(name, text[:end]).calls) for end in range(len(text))} <= {
        "()",
        str(parse(name, text).calls),
    }


@pytest.mark.parametrize(
    ("prefix", "text", "expected"),
    [
        ("", "<think>\nA\n</think>\n\n  B\n", Parsed("  B\n", "A")),
        ("<think>\n", "A</think>B</think>", Parsed("B</think>", "A")),
        ("<think>\n", "<think>A</think>B", Parsed("B", "A")),
        ("<think>\n", "Unfinished", Parsed("", "Unfinished")),
        ("<think>\n\n</think>\n\n", "B", Parsed("B")),
        ("What is <think>?<|im_end|>\n<|im_start|>assistant\n", "A tag.", Parsed("A tag.")),
        ("", f"<think>{GOOD}</think>B", Parsed("B", GOOD)),
        ("<think>", GOOD, Parsed("", GOOD)),
        ("", f"<think><tool_call></think>B\n{GOOD}\nC", Parsed("B\nC", "<tool_call>", (F,))),
    ],
)
def test_reasoning_is_what_opens_the_reply(prefix, text, expected):
    assert parse("qwen3", text, prefix) == expected


def test_think_tags_are_text_to_a_template_without_them():
    assert parse("qwen2_5", "<think>A</think>B") == Parsed("<think>A</think>B")


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("qwen3", hermes("{'s': 1}"), "JSON is invalid"),
        ("qwen3", GOOD + hermes('{"s": "a\nb"}'), "JSON is invalid"),
        ("qwen3", GOOD.removesuffix("</tool_call>"), "</tool_call> is missing"),
        ("qwen3", hermes("[1]"), "not a JSON object"),
        ("qwen3", hermes('"{}"'), "not a JSON object"),
        ("qwen3", "<tool_call>7</tool_call>", "not a JSON object"),
        ("qwen3", '<tool_call>{"arguments": {}}</tool_call>', "no name"),
        ("qwen3", hermes('{"n": [NaN]}'), "NaN"),
        ("qwen3", hermes('{"n": 1e999}'), "infinite"),
        ("qwen3", hermes('{"n": 1, "n": 2}'), "'n' twice"),
        ("qwen3", hermes('{"s": "\\ud800"}'), "surrogate"),
        ("qwen3", hermes('{"n": ' + "9" * 5000 + "}"), "digits"),
        ("qwen3", hermes('{"n": ' + "[" * 100 + "]" * 100 + "}"), "nested"),
        ("qwen3_coder", qwen_xml(n="NaN"), "NaN"),
        ("qwen3_coder", qwen_xml(n="seven"), "'n' must be valid JSON"),
        ("qwen3_coder", qwen_xml(s="a", n=1).replace("</parameter>", "", 1), "not closed"),
        ("qwen3_coder", qwen_xml(s="a").removesuffix("</tool_call>") + qwen_xml(s="b"), "not closed"),
        ("qwen3_coder", qwen_xml(s=qwen_xml(x=1)), "closes no call"),
        ("qwen3_coder", "<tool_call><function=></function></tool_call>", "no name"),
        ("glm4_7", glm(s="a", n=1).replace("</arg_value>", "", 1), "not closed"),
        ("glm4_7", GOOD, "no name"),
        ("llama3_1", '{"name": "f", "parameters": {"n": }}', "JSON is invalid"),
        ("llama3_1", "<|python_tag|>print(1)", "JSON is invalid"),
        ("mistral_large_4", "[TOOL_CALLS]f{}", "[ARGS] is missing"),
        ("mistral_large_4", "[TOOL_CALLS][ARGS]{}", "no name"),
        ("mistral_large_4", "[TOOL_CALLS] []", "no call follows"),
        ("gemma4", '<|tool_call>call:f{s:<|"|>a}<tool_call|>', '<|"|> is missing'),
        ("gemma4", "<|tool_call>call:f{n:1 s:2}<tool_call|>", "a comma"),
        ("gptoss", "<|channel|>commentary to=functions.f<|message|>{", "JSON is invalid"),
        ("gptoss", "<|channel|>commentary to=functions.f<|message|>{}}", "<|call|> is missing"),
        ("gptoss", "<|channel|>commentary to=functions.f {}", "header"),
        ("declared", '<|content_invoke_tool_json|>{"name": "f", "args": {"n": NaN}}<|end_message|>', "NaN"),
        ("declared", '<|content_invoke_tool_json|>{"name": "f", "args": {}}', "format"),
    ],
    ids=lambda value: value[:24],
)
def test_a_malformed_call_stays_in_the_content(name, text, fault):
    parsed = parse(name, text)
    assert (parsed.content, parsed.calls) == (text, ())
    assert fault in parsed.malformed


def test_reasoning_is_split_from_a_malformed_call():
    parsed = parse("qwen3", "<think>A</think>\nB <tool_call>")
    assert (parsed.reasoning, parsed.content, parsed.calls) == ("A", "B <tool_call>", ())
    assert parsed.malformed.startswith("A tool call could not be read")


@pytest.mark.parametrize(("name", "write"), [("qwen3_coder", qwen_xml), ("glm4_7", glm)])
class TestBareValues:
    @pytest.mark.parametrize(
        "text",
        [
            "\n\n a \n",
            '"quoted"',
            "null",
            "a</parameter></arg_value>b",
            "<parameter=x><arg_key>x",
            "<tool_call>",
        ],
    )
    def test_a_string_is_kept_exactly(self, name, write, text):
        assert parse(name, write(s=text, n=1)).calls == (Call("f", {"s": text, "n": 1}),)

    @pytest.mark.parametrize(
        ("schema", "text", "value"),
        [
            ({"type": "boolean"}, "True", True),
            ({"type": "array"}, "['a\\n', None]", ["a\n", None]),
            ({"type": ["string", "null"]}, "null", None),
            ({"type": "string", "nullable": True}, "None", None),
            ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
            ({"oneOf": [{"type": "string"}, {"type": "number"}]}, "7", 7),
            ({"enum": ["1", "2"]}, "1", "1"),
            ({"const": 1}, "1", 1),
            ({"$ref": "#/$defs/Zip"}, "10001", "10001"),
            ({"$ref": "#/$defs/Loop"}, "1", 1),
            ({}, "[1]", [1]),
            ({}, "007", "007"),
            ({}, "NaN", "NaN"),
            ({}, "{a: 1}", "{a: 1}"),
            ({"type": [{}], "anyOf": 3}, "1", 1),
            (True, '"a"', '"a"'),
        ],
    )
    def test_the_schema_gives_the_type(self, name, write, schema, text, value):
        definitions = {"Zip": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
        (call,) = parse(name, write(x=text), tools=tools_with({"x": schema}, **{"$defs": definitions})).calls
        assert json.dumps(call.arguments) == json.dumps({"x": value})


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ('<|python_tag|>{"name": "f", "parameters": {}}', (F,)),
        ('{"type": "function", "name": "f", "parameters": {}}; {"name": "f", "arguments": {}}', (F, F)),
        ('{"name": "Ada", "born": 1815}', ()),
        ('For example {"name": "f", "parameters": {}}', ()),
    ],
)
def test_llama_tells_a_call_from_an_answer_in_json(text, calls):
    assert parse("llama3_1", text) == Parsed("" if calls else text, calls=calls)


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.f<|channel|>commentary json",
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>analysis to=functions.f",
    ],
)
def test_harmony_reads_each_order_of_header(header):
    text = (
        "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>commentary<|message|>B<|end|>"
        f'<|start|>assistant{header}<|message|>{{"s": "<|end|>"}}'
    )
    assert parse("gptoss", text) == Parsed("B", "A", (Call("f", {"s": "<|end|>"}),))


def test_harmony_goes_on_in_the_channel_that_the_prompt_opened():
    assert parse("gptoss", "A", prefix="<|start|>assistant<|channel|>analysis<|message|>") == Parsed("", "A")


def test_a_response_template_reads_a_format_that_is_not_ours():
    question = {"role": "user", "content": "?"}
    reply = {"role": "assistant", "content": "B", "reasoning_content": "A", "tool_calls": [call_of("f", {})]}
    prompt = template_of("declared").render([question], TOOLS)
    whole = template_of("declared").render([question, reply], TOOLS, generation_prompt=False)
    assert parser_of("declared").name == "response_template"
    assert parse("declared", whole.removeprefix(prompt), prompt) == Parsed("B", "A", (F,))


def test_a_response_template_keeps_plain_text_and_refuses_an_unclosed_call():
    tokenizer = byte_tokenizer("{{ tools | tojson }}<bot>")
    call = {"open": "<run>", "close": "</run>", "transform": {"name": "f", "arguments": {"s": "{content}"}}}
    tokenizer.response_template = {"start_anchor": "<bot>", "fields": {"content": {}, "tool_calls": call}}
    parser = select_parser(ChatTemplate(tokenizer))
    plain, closed, unclosed = (
        parser.parse(text, prefix="<bot>", tools=TOOLS) for text in (" a\n", "<run>ls</run>", "<run>ls")
    )
    assert (plain, closed) == (Parsed(" a\n"), Parsed("", calls=(Call("f", {"s": "ls"}),)))
    assert (unclosed.content, unclosed.calls) == ("<run>ls", ())
    assert "not closed" in unclosed.malformed


def check_promises(name, text, prefix=""):
    parsed, without_tools = parse(name, text, prefix), parse(name, text, prefix, tools=())
    assert (without_tools.calls, without_tools.malformed) == ((), None)
    if parsed.malformed:
        assert (parsed.content, parsed.calls) == (without_tools.content, ())
        assert parsed.malformed.isprintable()
        assert len(parsed.malformed) < 600
    for call in parsed.calls:
        assert call.name
        assert (
            json.loads(json.dumps(call.arguments, allow_nan=False, ensure_ascii=False).encode())
            == call.arguments
        )
    return parsed


def pieces_of(name):
    return re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", written_reply(name), re.DOTALL)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_mutated_replies_keep_the_promises(name):
    rng = random.Random(0)
    extras = ["<think>", "</think>", "NaN", "1e999", "\\ud800", "\\", "'", "[", "{", "\0", "null", ""]
    outcomes = set()
    for _ in range(400):
        pieces = pieces_of(name)
        for _ in range(rng.randrange(1, 4)):
            noise = rng.choice([*pieces, *extras, rng.randbytes(8).decode(errors="replace")])
            start = rng.randrange(len(pieces))
            pieces[start : start + rng.randrange(3)] = [noise]
        parsed = check_promises(name, "".join(pieces), rng.choice(["", "", "<think>"]))
        outcomes.add("calls" if parsed.calls else "malformed" if parsed.malformed else "text")
    assert outcomes == {"calls", "malformed", "text"}


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_reply_that_repeats_itself_keeps_the_promises(name):
    """Quadratic time or recursion would show here, as a hang or an error."""
    pieces = pieces_of(name)
    for index, piece in enumerate(pieces):
        for repeated in {piece if piece.startswith(("<", "[")) else " ", "["}:
            check_promises(name, "".join(pieces[:index]) + repeated * (100_000 // len(repeated)))
