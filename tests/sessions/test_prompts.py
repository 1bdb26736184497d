from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pytest

from milepost.config import DataConfig
from milepost.data import Dataset
from milepost.errors import InputError
from milepost.models import Pretrained
from milepost.sessions.prompts import encode_prompts
from milepost.trace import Example
from tests.support.models import BOS, byte_tokenizer

HI = {"role": "user", "content": "hi"}


def real_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def encode(tokenizer, messages, tools=None, **settings):
    examples = [Example("0", messages, tools=tools, where="line 4")]
    dataset = Dataset(path=Path("rows.jsonl"), examples=examples, skipped=[], label_key=None, columns=[])
    (prompt,), _ = encode_prompts(dataset, tokenizer, DataConfig(path=dataset.path, **settings), 10_000)
    return prompt.tokens.tolist()


@pytest.mark.parametrize(
    ("template", "use_template", "text"),
    [
        ("llama3_1", True, "hi"),
        ("llama3_1", False, "hi"),
        (None, True, "hi"),
        (None, True, "<|begin_of_text|>hi"),
    ],
)
def test_a_prompt_has_exactly_one_bos(template, use_template, text):
    tokenizer = byte_tokenizer(template and real_template(template), bos="<|begin_of_text|>")
    tokens = encode(tokenizer, [{"role": "user", "content": text}], apply_chat_template=use_template)
    assert (tokens[0], tokens.count(BOS)) == (BOS, 1)


def test_tools_and_template_arguments_render_as_in_transformers():
    tokenizer = byte_tokenizer(real_template("qwen3"))
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    expected = tokenizer.apply_chat_template(
        [HI], tools=tools, add_generation_prompt=True, enable_thinking=False
    )
    assert (
        encode(tokenizer, [HI], tools, chat_template_args={"enable_thinking": False}) == expected["input_ids"]
    )


@pytest.mark.parametrize(
    ("template", "complaint"),
    [("{{ raise_exception('roles must alternate') }}", "alternate"), (None, "one text")],
)
def test_a_prompt_that_cannot_be_rendered_is_named(template, complaint):
    with pytest.raises(InputError, match=f"rows.jsonl, line 4: .*{complaint}"):
        encode(byte_tokenizer(template), [HI, HI])


def test_a_reply_keeps_its_special_tokens_and_spacing_and_drops_unknown_ids():
    tokenizer = byte_tokenizer()
    assert (
        Pretrained.decode(SimpleNamespace(tokenizer=tokenizer), [*tokenizer.encode("a , b ."), 270])
        == "<s>a , b ."
    )


def test_half_a_character_in_a_tool_is_refused_with_its_row():
    tools = [{"name": "weigh", "description": "A cut emoji: \ud83d"}]
    with pytest.raises(InputError, match=r"line \d+: cannot render this prompt: .*\\ud83d"):
        encode(byte_tokenizer("{{ tools | tojson }}"), [HI], tools)
