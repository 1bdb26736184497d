"""A data file gives examples that a run can use, or an InputError that names it."""

import base64
import csv
import datetime
import decimal
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from milepost.config import DataConfig
from milepost.content import images_in
from milepost.data import read_examples
from milepost.errors import InputError
from milepost.images import FORMATS
from milepost.observe.text import json_line
from milepost.sessions.demonstrations import Demonstrator, encode_demonstrations
from milepost.sessions.prompts import encode_prompts
from milepost.sessions.template import ChatTemplate
from tests.fuzz.mutation import as_json, mutated_bytes, mutated_json, mutated_value, random_text, strict_json
from tests.sessions.harness import TOOLS, user
from tests.support.models import EOS
from tests.support.scripted import TOKENIZER
from tests.support.sighted import painted

PICTURE = base64.b64encode(painted("red", (2, 2))).decode()
CALL = {"id": "c", "type": "function", "function": {"name": "weigh", "arguments": '{"a": "pear", "b": 2}'}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    user([{"type": "text", "text": "Weigh it."}]),
    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL], "weight": 0},
    {"role": "tool", "tool_call_id": "c", "content": "7"},
    {"role": "assistant", "content": "Seven."},
]
SHAREGPT = [
    {"from": "human", "value": "Weigh it."},
    {"from": "function_call", "value": json.dumps({"name": "weigh", "arguments": {"b": 2}})},
    {"from": "observation", "value": {"grams": 7}},
    {"from": "gpt", "value": "Seven."},
]
ROWS = [
    {"id": 1, "question": "What is 2 + 3?", "answer": "5", "level": 0.5},
    {"prompt": [user("Hi")], "reward_model": {"ground_truth": [1]}, "extra_info": {"index": 3}},
    {"messages": CONVERSATION, "tools": TOOLS},
    {"messages": json.dumps(CONVERSATION), "tools": json.dumps(TOOLS), "label": 7},
    {"conversations": SHAREGPT, "system": "Be brief.", "functions": [TOOLS[0]["function"]]},
    {"instruction": "Add.", "context": "2, 3", "history": [["Hi", "Hello"]], "output": "5"},
    {"prompt": repr([user("Hi")]), "completion": [{"role": "assistant", "content": "Hello"}]},
    {"problem": "<image> What?", "images": [{"bytes": PICTURE, "path": None}], "answer": "red"},
    {"prompt": [user([{"type": "image", "image": "red.png"}, "What?"])], "answer": "red"},
    {"text": "A red square.", "image": "red.png"},
]
TYPED_COLUMNS = {
    "question": ["What is 2 + 3?", "And 4?"],
    "answer": pa.array(["5", "9"]).dictionary_encode(),
    "tools": pa.array([json.dumps(TOOLS), None], pa.json_()),
    "extra_info": [{"index": 1, "tags": ["a"]}, {"index": 2, "tags": []}],
    "counts": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
    "share": pa.array([0.1, None], pa.float32()),
    "price": [decimal.Decimal("1.50"), None],
    "when": [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), None],
    "blob": [b"\xff\0", b"text"],
}
MODES = [{}, {}, {"demonstrations": True}, {"demonstrations": True}, {"captions": True}]
MODES += [{"label_key": "reward_model.ground_truth.0"}]


def jsonl(rows):
    return "".join(f"{as_json(row)}\n" for row in rows).encode()


def table(rows, separator=","):
    writer = csv.writer(text := io.StringIO(), delimiter=separator)
    writer.writerow(rows[0])
    writer.writerows([c if isinstance(c, str) else as_json(c) for c in row.values()] for row in rows)
    return text.getvalue().encode(errors="surrogatepass")


def arrow(columns, open_writer):
    with open_writer(sink := io.BytesIO(), columns.schema) as writer:
        writer.write_table(columns)
    return sink.getvalue()


@pytest.fixture
def check(tmp_path):
    (tmp_path / "red.png").write_bytes(base64.b64decode(PICTURE))
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "0.arrow").write_bytes(arrow(pa.table(TYPED_COLUMNS), pa.ipc.new_stream))
    demonstrator = Demonstrator(ChatTemplate(TOKENIZER), True, [EOS])

    def use(path, mode):
        dataset = read_examples(path, **mode)
        assert len({example.id for example in dataset.examples}) == len(dataset.examples) > 0
        for example in dataset.examples:
            assert strict_json(json_line(vars(example)))["id"] == example.id
            assert all(image.pil().size == image.size for image in images_in(example.messages))
        if any(images_in(example.messages) for example in dataset.examples):
            return  # This tokenizer's model takes none.
        if mode.get("demonstrations"):
            encode_demonstrations(dataset, demonstrator, 4096)
        else:
            encode_prompts(dataset, TOKENIZER, DataConfig(), 4096)

    def check(name, content, mode):
        (file := tmp_path / name).write_bytes(content)
        path = file.parent if file.name == "state.json" else file
        try:
            use(path, mode)
        except InputError as error:
            message = str(error)
        else:
            return True
        assert message.startswith(str(path))
        return False

    return check


def test_text_files(fuzz, check):
    def draw(rng):
        row = rng.choice(ROWS)
        other = mutated_value(rng, row, ROWS)
        rows = rng.choice([[other], [row, other], [other, row]])
        files = {"rows.jsonl": jsonl(rows), "rows.json": as_json(rng.choice([rows, {"data": rows}])).encode()}
        if isinstance(other, dict):
            files |= {"rows.csv": table(rows), "rows.txt": table(rows, "\t")}
        name, content = rng.choice(list(files.items()))
        if rng.random() < 0.1:
            content = content.decode(errors="replace").encode(rng.choice(["utf-16", "utf-32", "utf-16-be"]))
        return name, mutated_bytes(rng, content) if rng.random() < 0.2 else content, rng.choice(MODES)

    fuzz(draw, check, 300)


def test_arrow_files(fuzz, check):
    tables = [pa.table({"prompt": [None, None]})]  # Its rows take no room, however many it claims.
    tables += [pa.table(TYPED_COLUMNS), pa.Table.from_pylist([ROWS[1]] * 2), pa.Table.from_pylist([ROWS[7]])]
    files = [
        arrow(t, writer) for t in tables for writer in (pq.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream)
    ]

    def draw(rng):
        if rng.random() < 0.1:
            return "saved/state.json", mutated_json(rng, {"_data_files": [{"filename": "0.arrow"}]}), {}
        if rng.random() < 0.2:
            cells = pa.array([as_json(mutated_value(rng, TOOLS))], pa.json_())
            columns = pa.table({"question": ["Hi"], rng.choice(["tools", "answer"]): cells})
            return "rows.parquet", arrow(columns, pq.ParquetWriter), {}
        return "rows.arrow", mutated_bytes(rng, rng.choice(files)), {}

    fuzz(draw, check, 150)


@pytest.mark.filterwarnings("ignore:::PIL")
def test_images(fuzz, check):
    turned = b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0"
    files = [painted("red", (5, 3), kind, exif=exif) for kind in FORMATS for exif in (b"", turned)]

    def draw(rng):
        image = base64.b64encode(mutated_bytes(rng, rng.choice(files))).decode()
        return "rows.jsonl", jsonl([user_row(f"data:image/png;base64,{image}")]), {}

    def user_row(url):
        return {"prompt": [user([{"type": "image_url", "image_url": {"url": url}}, "What?"])]}

    fuzz(draw, check, 60)


def test_any_text_is_read_back_from_every_format(fuzz, tmp_path):
    def draw(rng):
        # A table's cells lose the spaces around them, and their carriage returns.
        texts = (f"({random_text(rng)})".replace("\r", "") for _ in range(4))
        return ([{"question": question, "answer": next(texts)} for question in texts],)

    def check(rows):
        parquet = arrow(pa.Table.from_pylist(rows), pq.ParquetWriter)
        for content in (jsonl(rows), parquet, *(table(rows, separator) for separator in ",\t;|")):
            (path := tmp_path / "rows").write_bytes(content)
            examples = read_examples(path).examples
            assert [{"question": e.messages[0]["content"], "answer": e.label} for e in examples] == rows
        return True

    fuzz(draw, check, 15)
