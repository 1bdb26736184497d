"""A reply parser never raises, gives only calls that JSON can hold, and reads back what a template wrote."""

import json
import re
from functools import cache

from milepost.sessions.parsing import select_parser
from milepost.sessions.parsing.inline import InlineParser
from milepost.sessions.parsing.json_formats import JSON_FORMATS
from milepost.sessions.template import ChatTemplate, call_of
from tests.fuzz.mutation import LITERALS, mutated_text, mutated_value, random_value, strict_json
from tests.sessions.harness import user
from tests.support.templates import FAMILIES, declaring_tokenizer, family_tokenizer

ARGUMENTS = {"code": 'a < "b"\n', "count": -3, "options": {"paths": ["it's", 0.5], "on": True, "limit": None}}
WRITTEN_OUT = {
    "granite": '<|tool_call|>[{"name": "run", "arguments": {"count": 1}}]',
    "mistral": '[TOOL_CALLS] [{"name": "run", "arguments": {}, "id": "call00000"}]'
    "[TOOL_CALLS]run[CALL_ID]call00001[ARGS]{}",
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.run:0<|tool_call_argument_begin|>"
    '{"count": 1}<|tool_call_end|><|tool_calls_section_end|>',
}
"""Forms that no template at hand writes."""
TEMPLATES = [*FAMILIES, "declared"]
WORDS = [
    *LITERALS,
    "[" * 70 + "]" * 70,
    "[" * 2000,
    "<think>",
    "</think>",
    "\\ud800",
    "\\u0000",
    "'\\x00'",
    "None",
    "Infinity",
]
TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
TYPES |= {list: "array", dict: "object"}


def tools_for(arguments):
    properties = {key: {"type": TYPES[type(value)], "description": key} for key, value in arguments.items()}
    parameters = {"type": "object", "properties": properties}
    return [
        {"type": "function", "function": {"name": "run", "description": "Runs.", "parameters": parameters}}
    ]


@cache
def template_of(name):
    return ChatTemplate(family_tokenizer(name) if name in FAMILIES else declaring_tokenizer())


@cache
def parser_of(name):
    if name in WRITTEN_OUT:
        return InlineParser(None, next(form for form in JSON_FORMATS if form.name == name))
    return select_parser(template_of(name))


def written(name, arguments):
    """From just past the generation prompt's role to the stop token."""
    reply = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call_of("run", arguments)]}
    render, tools = template_of(name).render, tools_for(arguments)
    prompt, whole = render([user("?")], tools), render([user("?"), reply], tools, generation_prompt=False)
    while not whole.startswith(prompt):  # It opens or closes reasoning.
        prompt = prompt[: prompt.rindex("<")]
    text = whole.removeprefix(prompt)
    return prompt[-40:], re.split("|".join(map(re.escape, FAMILIES.get(name, ["</s>"]))), text)[0]


def test_mutated_replies(fuzz):
    replies = {name: written(name, ARGUMENTS) for name in TEMPLATES}
    replies |= {name: ("", text) for name, text in WRITTEN_OUT.items()}
    schemas = [{"anyOf": [{"enum": ["1"]}, {"$ref": "#/properties/count"}], "const": 1, "nullable": True}]

    def draw(rng):
        name, (prefix, text) = rng.choice(list(replies.items()))
        tool = tools_for(ARGUMENTS)[0]
        tool = mutated_value(rng, tool, schemas) if rng.random() < 0.3 else tool
        return name, prefix, mutated_text(rng, text, WORDS), [tool]

    def check(name, prefix, text, tools):
        parsed, plain = (parser_of(name).parse(text, prefix=prefix, tools=own) for own in (tools, ()))
        assert (plain.calls, plain.malformed) == ((), None)
        if parsed.malformed:
            assert (parsed.content, parsed.calls) == (plain.content, ())
            assert parsed.malformed.isprintable()
        for call in parsed.calls:
            assert call.name.strip()
            assert strict_json(json.dumps(call.arguments, ensure_ascii=False).encode()) == call.arguments
        return bool(parsed.calls)

    fuzz(draw, check, 400)


def test_a_written_call_is_read_back(fuzz):
    def draw(rng):
        keys = rng.sample(["code", "dry-run", "n", "é"], k=rng.randrange(4))
        return rng.choice(TEMPLATES), {key: random_value(rng) for key in keys}

    def check(name, arguments):
        prefix, text = written(name, arguments)
        parsed = parser_of(name).parse(text, prefix=prefix, tools=tools_for(arguments))
        read = [(call.name, json.dumps(call.arguments, sort_keys=True)) for call in parsed.calls]
        assert read == [("run", json.dumps(arguments, sort_keys=True))]  # As text, 1 is neither 1.0 nor true.
        return True

    fuzz(draw, check, 60)
