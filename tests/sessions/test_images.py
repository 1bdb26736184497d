"""Images in a session's turns, under the real templates of vision-language models."""

import functools
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest

import milepost
from milepost import BadRequest
from milepost.content import images_in, openai_part, pieces_of
from milepost.models import Pretrained
from milepost.models.vision.processor import NoImages
from milepost.sessions.conversation import Conversation
from milepost.tasks.tool_results import content_of_result
from tests.sessions.harness import Harness, user
from tests.support.scripted import CHAT_TEMPLATE, TOKENIZER, call
from tests.support.sighted import picture, save_sighted, shown
from tests.support.templates import template_source

RED, BLUE, WIDE = picture("red"), picture("blue"), picture("red", (128, 64))
REAL = {
    "qwen3_vl": "<|im_end|>",
    "qwen2_5_vl": "<|im_end|>",
    "gemma3": "<end_of_turn>",
    "idefics3": "<end_of_utterance>",
}
ENDS = REAL | {"text_from_tools": "</s>"}
TEXT_FROM_TOOLS = CHAT_TEMPLATE.replace(
    "{{- m.content }}",
    "{%- if m.role == 'user' and m.content is not string %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else 'MARKER' }}{% endfor %}{% else %}{{ m.content }}{% endif %}",
)


@pytest.fixture(scope="module")
def open_session(tmp_path_factory):
    @functools.cache
    def load(name):
        family, source = (name, template_source(name)) if name in REAL else ("qwen3_vl", TEXT_FROM_TOOLS)
        folder = save_sighted(tmp_path_factory.mktemp(name), family, source, [ENDS[name]])
        return Pretrained(str(folder))

    def open_session(name="qwen3_vl"):
        return Harness(load(name).tokenizer, [ENDS[name]], vision=load(name).architecture.vision)

    return open_session


def chatting(session):
    return SimpleNamespace(chat=lambda messages, tools: session.ask(messages, tools=tools))


def placed_in(request):
    return [(placed.image, placed.start) for placed in request.images]


@pytest.mark.parametrize("name", REAL)
async def test_appended_turns_are_what_the_processor_makes_of_the_whole(open_session, name):
    session, end = open_session(name), ENDS[name]
    messages, space = [shown(RED, "One?")], " " * (name == "idefics3")
    for question in (user("Two?"), shown("Is", WIDE, "or", BLUE), shown(RED)):
        messages += [await session.ask(messages, f"{space}Yes.{end}"), question]
    await session.ask(messages, f"No.{end}")

    def as_parts(message):
        pieces = pieces_of(message["content"])
        parts = [
            {"type": "text", "text": p.strip()} if isinstance(p, str) else {"type": "image"} for p in pieces
        ]
        return {"role": message["role"], "content": parts}

    vision, last = session.vision, session.requests[-1]
    text = session.tokenizer.apply_chat_template(
        [*map(as_parts, messages)], add_generation_prompt=True, tokenize=False
    )
    assert (
        last.prompt.tolist() == vision.process(text.split(vision.marker), images_in(messages)).tokens.tolist()
    )
    assert [placed.image for placed in last.images] == [RED, WIDE, BLUE, RED]
    for placed in last.images:
        assert np.array_equal(last.prompt[placed.start : placed.end], vision.tokens_of(placed.image))
    (leaf,) = session.trace().leaves
    starts = np.cumsum([0, *(len(span.tokens) for span in leaf.path())])
    in_trace = [
        (p.image, start + p.start)
        for span, start in zip(leaf.path(), starts, strict=False)
        for p in span.images
    ]
    assert in_trace == placed_in(last)


async def test_a_history_with_another_image_continues_nothing(open_session):
    session = open_session()
    reply = await session.ask([shown(RED, "?")], "Red.<|im_end|>")
    respelt = user([openai_part(RED), {"type": "text", "text": "?"}])
    for first in (respelt, shown(BLUE, "?")):
        await session.ask([first, reply, user("Sure?")], "Yes.<|im_end|>")

    assert session.prompt(1) == session.prompt(2)
    assert [turn.continues for turn in session.turns()] == [None, 0, None]
    images = [[p.image for span in leaf.path() for p in span.images] for leaf in session.trace().leaves]
    assert images == [[RED], [BLUE]]
    session.assert_trained_as_sampled()


@pytest.mark.parametrize("name", ["qwen3_vl", "text_from_tools"])
async def test_a_tool_may_return_images(open_session, name):
    session = open_session(name)

    def zoom(times: int):
        """Looks closer."""
        return [{"zoom": times}, PIL.Image.new("RGB", (64, 64), "blue")]

    session.queue(call("zoom", times=2) + ENDS[name])
    session.queue(f"Blue.{ENDS[name]}")
    await milepost.run_tools(chatting(session), [shown(RED, "?")], [zoom])
    assert [placed.image.pil().getpixel((0, 0)) for placed in session.requests[1].images] == [
        (255, 0, 0),
        (0, 0, 255),
    ]
    assert '{"zoom": 2}<|vision_start|><|image_pad|>' in session.prompt_text()
    assert len(session.trace().leaves) == 1


@pytest.mark.parametrize(
    ("result", "pieces"),
    [
        (
            {"caption": "x", "crops": [RED, BLUE]},
            ['{"caption": "x", "crops": ["[image]", "[image]"]}', RED, BLUE],
        ),
        (["a", openai_part(RED), {"type": "image", "image": BLUE}], ["a", RED, BLUE]),
        (RED.data, [RED]),
        (
            [{"type": "image", "url": "https://example.org/a.png"}],
            ['[{"type": "image", "url": "https://example.org/a.png"}]'],
        ),
    ],
    ids=range(4),
)
def test_a_results_images_are_shown_wherever_they_lie(result, pieces):
    assert pieces_of(content_of_result(result)) == pieces


@pytest.mark.parametrize(
    ("size", "complaint"), [((1, 300), "refuses an image of 1x300"), ((64, 64), "Scale them down")]
)
async def test_an_image_that_does_not_fit_is_the_tools_error(open_session, monkeypatch, size, complaint):
    monkeypatch.setattr(
        milepost.images, "MAX_CONTEXT_IMAGE_BYTES", 10**6 if size[0] == 1 else RED.nbytes + 99
    )
    session = open_session()

    def crop():
        return picture("blue", size)

    session.queue(call("crop") + "<|im_end|>")
    session.queue("Oh.<|im_end|>")
    await milepost.run_tools(chatting(session), [shown(RED, "?")], [crop])
    assert complaint in session.prompt_text()
    assert len(session.requests[1].images) == 1


async def test_ids_with_an_images_tokens_and_no_image_are_refused(open_session):
    session = open_session()
    with pytest.raises(BadRequest, match="no image"):
        await Conversation(session.draws, session.codec).continue_ids(session.vision.tokens_of(RED), None, ())


async def test_text_that_spells_the_marker_is_no_image(open_session):
    session = open_session()
    await session.ask([shown("<|image_pad|>", RED)], "Hm.<|im_end|>")
    (placed,) = session.requests[0].images
    assert session.prompt().index(session.vision.placeholder) < placed.start
    assert placed.length == session.prompt().count(session.vision.placeholder) - 1


@pytest.mark.parametrize(
    "source",
    ["/etc/hostname", "file:///etc/hostname", "http://127.0.0.1:1/a.png", "data:,x", "图片/a.png", None],
)
async def test_a_session_opens_no_path_and_no_address(open_session, source):
    with pytest.raises(BadRequest, match=r"messages\[0\]\.content\[0\]: "):
        await open_session().ask([user([{"type": "image_url", "image_url": {"url": source}}])])


async def test_a_model_without_its_processor_still_gets_the_text(open_session):
    session = Harness(open_session("idefics3").tokenizer, [ENDS["idefics3"]], vision=NoImages("it has none"))
    await session.ask([user("A question")], ENDS["idefics3"])
    assert "User: A question" in session.prompt_text()


async def test_an_image_is_never_dropped_in_silence(open_session, tmp_path):
    with pytest.raises(BadRequest, match="takes no images: it is a model of text alone"):
        await Harness(TOKENIZER, ["</s>"]).ask([shown(RED)])
    model = Pretrained(str(save_sighted(tmp_path, "idefics3", "{{ messages[0].content[0].text }}")))
    with pytest.raises(BadRequest, match="no place for an image"):
        await Harness(model.tokenizer, ["</s>"], vision=model.architecture.vision).ask([shown("a", RED)])
