"""Which tokens of a written conversation are learnt, under real templates."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from milepost.data import read_examples
from milepost.sessions.demonstrations import Demonstrator, Unlearnable
from milepost.sessions.template import ChatTemplate, call_of
from milepost.trace import Example
from tests.sessions.harness import TOOLS, user
from tests.support.models import EOS, byte_tokenizer
from tests.support.runs import public_file
from tests.support.scripted import TOKENIZER
from tests.support.templates import FAMILIES, family_tokenizer


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def demonstrator(tokenizer, stops=("</s>",), is_templated=True):
    return Demonstrator(ChatTemplate(tokenizer), is_templated, tokenizer.convert_tokens_to_ids(list(stops)))


def turns_of(episode, tokenizer):
    """For each, the text of its context and of what is learnt."""
    turns = {}
    for span, _ in episode.trace.sampled_spans():
        context = np.concatenate([part.tokens for part in span.path()[:-1]])
        turns.setdefault(span.turn, [tokenizer.decode(context), ""])[1] += tokenizer.decode(span.tokens)
    return [tuple(turns[turn]) for turn in sorted(turns)]


def turns(messages, tokenizer=TOKENIZER, **settings):
    return turns_of(demonstrator(tokenizer, **settings).episode(Example("", messages)), tokenizer)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_reply_is_learnt_up_to_its_stop_token_after_what_a_session_would_show(name):
    tokenizer = family_tokenizer(name)
    messages = [
        user("GIVEN one"),
        assistant("", tool_calls=[call_of("weigh", {"a": "LEARNT0"})]),
        {"role": "tool", "content": "GIVEN result", "tool_call_id": "probecall", "name": "weigh"},
        assistant("LEARNT1"),
        user("GIVEN two"),
        assistant("LEARNT2"),
    ]
    episode = demonstrator(tokenizer, FAMILIES[name]).episode(Example("", messages, tools=TOOLS))
    found = turns_of(episode, tokenizer)
    assert len(found) == 3
    for turn, (context, learnt) in enumerate(found):
        assert (learnt.count("LEARNT"), f"LEARNT{turn}" in learnt, "GIVEN" in learnt) == (1, True, False)
        assert learnt.endswith(FAMILIES[name])
        assert sum(map(learnt.count, FAMILIES[name])) == 1
        asked = ChatTemplate(tokenizer).render(messages[: 2 * turn + 1], TOOLS)
        assert asked.startswith(context)
        assert asked[len(context) :].strip() in ("", "<think>", "<think>\n\n</think>")


def test_turns_share_one_sequence_unless_the_template_drops_their_reasoning():
    messages = [user("a"), assistant("b", reasoning_content="WHY"), user("c"), assistant("d")]
    assert len(demonstrator(TOKENIZER).episode(Example("", messages)).trace.leaves) == 1
    first, second = turns(messages, family_tokenizer("qwen3"), stops=FAMILIES["qwen3"])
    assert ("WHY" in first[1], "WHY" in second[0]) == (True, False)


def test_a_reply_that_spells_the_stop_token_is_not_cut_there():
    assert turns([user("?"), assistant("It is </s>, in full.")])[0][1] == "It is </s>, in full.</s>"
    assert turns([user("?"), assistant("Done.</s>")])[0][1] == "Done.</s>"


@pytest.mark.parametrize(
    ("name", "reply", "part"),
    [
        ("qwen2_5", assistant("4", reasoning_content="Hm."), "reasoning"),
        ("llama3_1", assistant("Let me look.", tool_calls=[call_of("weigh", {})]), "text"),
        ("gptoss", assistant("", tool_calls=[call_of("f", {}), call_of("f", {"b": 2})]), "calls"),
    ],
)
def test_a_reply_is_never_learnt_in_part(name, reply, part):
    with pytest.raises(Unlearnable, match=f"leaves out some of a reply's {part}"):
        turns([user("?"), reply], family_tokenizer(name), stops=FAMILIES[name])


@pytest.mark.parametrize("name", ["deepseekv3", "qwen3"])
def test_reasoning_in_a_replys_content_is_learnt(name):
    messages = [user("?"), assistant("<think>\nHm.\n</think>\n\n4")]
    ((context, learnt),) = turns(messages, family_tokenizer(name), stops=FAMILIES[name])
    assert "Hm.\n</think>\n\n4" in learnt
    assert (context + learnt).count("<think>") == 1


def test_a_base_model_must_be_told_to_stop_where_its_template_ends_a_reply():
    tokenizer = family_tokenizer("qwen2_5")
    with pytest.raises(
        ValueError, match=rf"stop_token_ids = \[{tokenizer.convert_tokens_to_ids('<|im_end|>')}\]"
    ):
        turns([user("?"), assistant("!")], tokenizer, stops=["<|endoftext|>"])


def test_replies_of_no_weight_or_no_words_are_context_alone():
    messages = [user("a"), assistant("b", weight=0), user("c"), assistant(" "), user("e")]
    with pytest.raises(Unlearnable, match="no reply"):
        turns(messages)
    assert [learnt for _, learnt in turns([*messages, assistant("f"), user("g")])] == ["f</s>"]


def test_without_a_template_a_completion_follows_its_prompt_and_ends():
    assert turns([user("1 + 1 ="), assistant(" 2")], byte_tokenizer(None), is_templated=False) == [
        ("<s>1 + 1 =", " 2</s>")
    ]


def test_no_token_spans_a_prompt_and_its_reply():
    pieces = Tokenizer(models.BPE({"<s>": 0, "</s>": EOS, "a": 2, "b": 3, "ab": 4}, [("a", "b")]))
    pieces.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>")
    episode = demonstrator(tokenizer, is_templated=False).episode(
        Example("", [user("aba"), assistant("bab")])
    )
    assert [span.tokens.tolist() for span in episode.trace.spans()] == [[4, 2], [3, 4, EOS]]


def test_a_template_that_rewrites_what_was_asked_is_not_learnt_from():
    tokenizer = byte_tokenizer(
        "{{ messages | length }}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    )
    with pytest.raises(Unlearnable, match="rewrites the conversation"):
        turns([user("?"), assistant("!")], tokenizer)


@pytest.mark.parametrize("file", ["openai_tool_calls.jsonl", "sharegpt_glaive_toolcall.json"])
def test_public_files_are_learnt_from_their_replies_alone(file):
    path, tokenizer = public_file(f"sft/{file}"), family_tokenizer("qwen2_5")
    text, writer = path.read_text(), demonstrator(tokenizer, FAMILIES["qwen2_5"])
    rows = json.loads(text) if file.endswith(".json") else list(map(json.loads, text.splitlines()))

    def as_qwen_writes(turn):
        if turn.get("from") == "function_call":
            call = json.loads(turn["value"])
        elif "tool_calls" in turn:
            (call,) = (each["function"] for each in turn["tool_calls"])
            call = {"name": call["name"], "arguments": json.loads(call["arguments"])}
        else:
            return turn.get("value", turn.get("content"))
        return f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"

    examples = read_examples(path, demonstrations=True).examples
    for row, example in list(zip(rows, examples, strict=True))[::3]:
        written = row.get("messages") or row["conversations"]
        replies = [
            t for t in written if t.get("role", t.get("from")) in ("assistant", "gpt", "function_call")
        ]
        episode = writer.episode(example)
        assert [learnt for _, learnt in turns_of(episode, tokenizer)] == [
            f"{as_qwen_writes(t)}<|im_end|>" for t in replies
        ]
        assert len(episode.trace.leaves) == 1
