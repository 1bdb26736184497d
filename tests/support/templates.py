"""Real chat templates, read from the installed trl package, on tokenizers with one token per byte."""

import re
from importlib.metadata import distribution
from pathlib import Path

from tests.support.models import byte_tokenizer

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
ALL_TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)

_QWEN = ("<|im_end|>", "<|endoftext|>")
_GLM = ("<|endoftext|>", "<|user|>", "<|observation|>")
_LLAMA = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
_DEEPSEEK = ("<\uff5cend\u2581of\u2581sentence\uff5c>",)
_MISTRAL = ("</s>",)
_HARMONY = ("<|return|>", "<|call|>", "<|endoftext|>")
_GEMMA = ("<eos>", "<turn|>", "<|tool_response>")

FAMILIES = {
    "qwen2_5": _QWEN,
    "qwen3": _QWEN,
    "qwen3_coder": _QWEN,
    "qwen3_5_think": _QWEN,
    "qwen3_5_nothink": _QWEN,
    "glm4moe": _GLM,
    "glm4_7": _GLM,
    "glm5_2": _GLM,
    "llama3_1": _LLAMA,
    "llama3_2": _LLAMA,
    "deepseekv3": _DEEPSEEK,  # R1, which writes calls as V3 does
    "deepseekv3_v4": _DEEPSEEK,  # V3-0324
    "deepseekv3_v5": _DEEPSEEK,  # V3.1
    "deepseekv4_1_flash": _DEEPSEEK,
    "mistral_medium_3_5": _MISTRAL,
    "mistral_large_4": _MISTRAL,
    "gptoss": _HARMONY,
    "gemma4": _GEMMA,
}
"""Each template's stop tokens. The first is its tokenizer's EOS."""

_BOS = {
    _LLAMA: "<|begin_of_text|>",
    _DEEPSEEK: "<\uff5cbegin\u2581of\u2581sentence\uff5c>",
    _HARMONY: "<|startoftext|>",
    _GEMMA: "<bos>",
}
_MARKER = re.compile(
    r"""<\|[\w"]+\|?> | <\w+\|> | <\uff5c[\w\u2581]+\uff5c> | \uff5cDSML\uff5c
    | </?(?:think|tool_call|tool_response|arg_key|arg_value|sop)> | \[gMASK\] | \[/?[A-Z_]{4,}\]""",
    re.VERBOSE,
)
_RESPONSE_TEMPLATE = {
    "start_anchor": "<|message_model|>",
    "fields": {
        "thinking": {"open": "<|content_thinking|>", "close": "<|end_message|>"},
        "content": {"open": "<|content_text|>", "close": "<|end_message|>"},
        "tool_calls": {
            "open": "<|content_invoke_tool_json|>",
            "close": "<|end_message|>",
            "content": "json",
            "repeats": True,
            "transform": {"function": {"name": "{content.name}", "arguments": "{content.args}"}},
        },
    },
}


def template_source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def family_tokenizer(name):
    """The template's markers and stop tokens are special tokens."""
    source, stops = template_source(name), FAMILIES[name]
    tokenizer = byte_tokenizer(source, bos=_BOS.get(stops, "<s>"))
    markers = sorted({*stops, *_MARKER.findall(source)})
    tokenizer.add_special_tokens({"eos_token": stops[0], "extra_special_tokens": markers})
    return tokenizer


def declaring_tokenizer():
    """None of our formats reads its calls, and it declares its own."""
    tokenizer = byte_tokenizer(template_source("inkling"))
    tokenizer.response_template = _RESPONSE_TEMPLATE
    return tokenizer
