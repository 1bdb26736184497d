import base64
import json

import pytest
from typer.testing import CliRunner

from milepost import Image, InputError
from milepost.cli import app
from milepost.content import pieces_of
from milepost.data import read_examples
from tests.support.sighted import painted, picture

RED, BLUE = picture("red"), picture("blue")
BASE64 = base64.b64encode(RED.data).decode()


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "my pictures").mkdir()
    for name, image in [("red.png", RED), ("blue.png", BLUE), ("my pictures/rød.PNG", RED), ("red", RED)]:
        (tmp_path / name).write_bytes(image.data)


def question(path, **keys):
    return pieces_of(read_examples(path, **keys).examples[0].messages[-1]["content"])


@pytest.mark.parametrize(
    "cell",
    [
        "red.png",
        " ./red.png ",
        "red",
        "my pictures/rød.PNG",
        "my pictures\\rød.PNG",
        ["red.png"],
        "['red.png']",
        BASE64,
        RED.url,
        {"path": "red.png", "bytes": None},
        [{"image": "red.png"}],
    ],
    ids=range(11),
)
@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_a_column_holds_an_image_in_any_usual_way(save, cell, format):
    (example,) = read_examples(save([{"prompt": "What?", "Image": cell, "level": "1"}], format)).examples
    assert (pieces_of(example.messages[0]["content"]), example.metadata) == ([RED, "What?"], {"level": "1"})


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_a_hugging_face_data_set_holds_its_images_itself(save, format):
    black = painted("black", (4, 4), "tiff")
    rows = [
        {"problem": "<image>?", "images": [{"bytes": data, "path": "0.png"}]} for data in (RED.data, black)
    ]
    contents = [pieces_of(e.messages[0]["content"]) for e in read_examples(save(rows, format)).examples]
    assert contents == [[RED, "?"], [Image.from_bytes(black), "?"]]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "image": "red.png"},
        {"type": "image", "path": "red.png"},
        {"type": "image_url", "image_url": {"url": RED.url, "detail": "low"}},
        {"type": "input_image", "image_url": RED.url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}},
    ],
    ids=range(5),
)
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_message_holds_one_in_any_dialect(save, part, format):
    content = [{"type": "text", "text": "Is "}, part, {"type": "text", "text": " red?"}]
    assert question(save([{"prompt": [{"role": "user", "content": content}]}], format)) == [
        "Is ",
        RED,
        " red?",
    ]


@pytest.mark.parametrize(
    "content",
    ["<image> or <image>", [{"type": "image"}, {"type": "text", "text": " or "}, {"type": "image"}]],
)
def test_a_columns_images_take_their_places_in_order(save, content):
    messages = [{"role": "system", "content": "Look."}, {"role": "user", "content": content}]
    assert question(save([{"prompt": messages, "images": ["blue.png", "red.png"]}])) == [BLUE, " or ", RED]


def test_a_row_may_lack_its_image_but_not_its_prompt(save):
    rows = [
        {"prompt": "Hi", "image": None},
        *({"prompt": text, "image": "red.png"} for text in ("<image>", "")),
    ]
    dataset = read_examples(save(rows))
    assert [pieces_of(example.messages[0]["content"]) for example in dataset.examples] == [["Hi"], [RED]]
    assert len(dataset.skipped) == 1


@pytest.mark.parametrize("name", ["python:3.12-slim", "ghcr.io/org/task@sha256:ab12", "ubuntu", 7])
def test_a_sandboxs_image_is_metadata_and_a_marker_without_images_is_text(save, name):
    (example,) = read_examples(save([{"prompt": "Fix the <image> tag.", "image": name}])).examples
    assert (example.messages[0]["content"], example.metadata) == ("Fix the <image> tag.", {"image": name})


def test_the_key_names_another_column_or_none(save):
    path = save([{"prompt": "?", "image": "red.png", "more": {"figure": "blue.png"}}])
    assert [question(path, image_key=key) for key in ("more.figure", "")] == [[BLUE, "?"], ["?"]]
    result = CliRunner().invoke(app, ["data", str(path), "--image-key", "more.figure"])
    assert json.loads(result.stdout)["messages"][0]["content"][0] == {"type": "image", "image": str(BLUE)}


def test_a_function_may_draw_its_images(write):
    source = "from PIL import Image\ndef rows(): yield {'prompt': '?', 'image': Image.new('L', (3, 2), 9)}"
    image, _ = question(write("rows.py", source).with_name("rows.py:rows"))
    assert (image.size, image.pil().getpixel((0, 0))) == ((3, 2), (9, 9, 9))


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"image": "green.png"}, r"line 2: .*green\.png: there is no such file"),
        ({"image": "rows.jsonl"}, r"line 2: .*rows\.jsonl: an image is none of PNG"),
        ({"image": BASE64[:-60]}, "line 2: an image is damaged"),
        ({"image": "https://example.org/a.png"}, "line 2: .* no image is fetched"),
        ({"image": 3}, "line 2: an image is given as int"),
        ({"image": {"file": "red.png"}}, "line 2: an image is given as dict"),
        (
            {"prompt": "<image><image>", "image": "red.png"},
            "line 2, 'image': .* place for 2 images, .* has 1",
        ),
        ({"prompt": "<image>"}, "line 2, 'image': .* place for 1 images, .* has 0"),
        (
            {"prompt": [{"role": "assistant", "content": [{"type": "image"}]}]},
            "line 2, 'prompt': an assistant",
        ),
        (
            {"prompt": [{"role": "user", "content": "?", "images": ["red.png"]}]},
            "line 2, .*'images' would be ignored",
        ),
        (
            {"prompt": [{"role": "user", "content": [{"text": "?", "image": "red.png"}]}]},
            "line 2, .*would be ignored",
        ),
        (
            {"prompt": [{"role": "user", "content": [{"type": "image", "index": 1}]}]},
            "line 2, .*has the index 1",
        ),
        (
            {
                "prompt": [{"role": "user", "content": [{"type": "image", "image": "red.png"}]}],
                "image": "red.png",
            },
            "line 2, .*holds images itself",
        ),
        ({"image": "red.png", "images": "blue.png"}, "both 'images' and 'image' could be meant"),
    ],
    ids=range(14),
)
def test_a_bad_image_is_refused_with_its_place(save, row, complaint):
    with pytest.raises(InputError, match=rf"rows\.jsonl: {complaint}"):
        read_examples(save([{"prompt": "?", "image": "red.png"}, {"prompt": "?"} | row]))


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"prompt": "<image>?", "figure": "red.png"}, "'figure' seems to hold"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "no column holds one"),
    ],
)
def test_a_place_for_an_image_is_never_left_empty_in_silence(save, row, complaint):
    with pytest.raises(InputError, match=complaint):
        read_examples(save([row]))


@pytest.mark.parametrize("source", ["\0\ud83d", "~\ud83d.png"], ids=ascii)
def test_half_a_character_in_an_image_is_refused_with_its_row(save, source):
    with pytest.raises(InputError, match=r"line 1: .*\\ud83d"):
        read_examples(save([{"prompt": "What?", "image": source}]))
