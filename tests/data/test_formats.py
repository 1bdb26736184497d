import datetime
import decimal
import gzip
import json
import math
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from milepost.data import limits, read_examples
from milepost.errors import InputError
from milepost.trace import Example

ROWS = [
    {"question": "Café, thé; €5?", "answer": "025", "source_name": "a"},
    {"question": 'Say "hi"\nplease', "answer": "1,000", "source_name": "b"},
]
EXAMPLES = [
    Example("0", [{"role": "user", "content": "Café, thé; €5?"}], "025", None, {"source_name": "a"}),
    Example("1", [{"role": "user", "content": 'Say "hi"\nplease'}], "1,000", None, {"source_name": "b"}),
]
HEADER = "question,answer,source_name\n"
FIRST, SECOND = '"Café, thé; €5?",025,a\n', '"Say ""hi""\nplease","1,000",b\n'
CSV = HEADER + FIRST + SECOND
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SEMICOLONS = 'question;answer;source_name\n"Café, thé; €5?";025;a\n"Say ""hi""\nplease";1,000;b\n'
OTHER_SAVES = {
    "semicolons.csv": SEMICOLONS,
    "separator_line.csv": "sep=;\n" + SEMICOLONS,
    "commas.tsv": CSV,
    "windows.CSV": CSV.replace("\n", "\r\n"),
    "old_mac.csv": CSV.replace("\n", "\r"),
    "header_spelling.csv": " Question , ANSWER,Source Name\n" + FIRST + SECOND,
    "padding.csv": HEADER + ' "Café, thé; €5?", 025 , a\n' + SECOND,
    "blank_rows.csv": "\n" + HEADER + FIRST + "  \n,,\n" + SECOND + ",,\n\n",
    "title.csv": "Sums,,\n\n" + CSV,
    "empty_column.csv": "".join(row[:-1] + ",\n" for row in (HEADER, FIRST, SECOND)),
    "joined.csv": HEADER + FIRST + HEADER + SECOND,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"data": ROWS}),
    "indented.jsonl": "\n\n".join(json.dumps(row, indent=2) for row in ROWS),
    "joined.jsonl": JSONL.replace("{", "\ufeff{"),
}
BROKEN = {
    "empty.csv": ("", "holds no rows"),
    "header.csv": (HEADER, "holds no rows"),
    "empty.json": ("[]", "holds no rows"),
    "comma.csv": (HEADER + "q,1,000,a\n", "row 2: the header has 3 columns.*has 4. Put quotes"),
    "short.csv": (CSV + "q\n", "row 4: the header has 3 columns.*has 1"),
    "quote.csv": (HEADER + FIRST + '"q,1,a\nr,2,b\n', "row 3: a cell opens with a quote"),
    "twice.csv": ("prompt,answer,Answer\nq,1,2\n", "the header has 2 columns named 'answer'"),
    "data_as_header.csv": ("q,kind\nWhy?,question\nHow?,text\n", "found no prompt among the columns q, kind"),
    "cut.jsonl": (JSONL + '{"question": "q"\n' + JSONL, "line 3: the JSON that starts here breaks"),
    "latex.jsonl": (r'{"prompt": "\sqrt 2"}', "line 1: .*doubled backslashes"),
    "strings.json": ('["q"]', "row 1: not an object"),
    "digits.jsonl": ('{"answer": ' + "9" * 5000 + "}", "line 1: a number has too many digits"),
    "deep.jsonl": ('{"a":' * 101 + "1" + "}" * 101, "line 1: values are nested more than 100"),
    "deeper.json": ("[" * 100_000, "line 1: values are nested more than 100"),
    "cyrillic.csv": (b"prompt\n" + "Привет".encode("cp1251"), "line 2: not valid UTF-8"),
    "mixed.csv": ("prompt\né\n".encode() + "é\n".encode("cp1252"), "line 3: not valid UTF-8"),
    "packed.jsonl.gz": (gzip.compress(b"{}"), "is compressed with gzip"),
    "book.xlsx": (b"PK\x03\x04", "is a workbook"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    "page.parquet": ("<html>", "does not start as a .parquet file"),
    "cut.parquet": (b"PAR1" + bytes(50), "cannot read cut.parquet"),
}


@pytest.mark.parametrize("format", ["jsonl", "json", "csv", "tsv", "parquet", "arrow"])
def test_every_format_gives_the_same_examples(save, format):
    assert read_examples(save(ROWS, format)).examples == EXAMPLES


@pytest.mark.parametrize("name", OTHER_SAVES)
def test_how_a_file_was_saved_changes_nothing(write, name):
    assert read_examples(write(name, OTHER_SAVES[name])).examples == EXAMPLES


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_the_encoding_changes_nothing(write, encoding):
    assert read_examples(write("a.csv", CSV.encode(encoding))).examples == EXAMPLES
    assert read_examples(write("a.jsonl", JSONL.encode(encoding))).examples == EXAMPLES


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_place_and_cause(write, name):
    content, complaint = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}: {complaint}"):
        read_examples(write(name, content))


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("blank_rows.csv", ["row 3", "row 6"]),
        ("indented.jsonl", ["line 1", "line 7"]),
        ("wrapped.json", ["row 1", "row 2"]),
    ],
)
def test_places_count_as_editors_and_spreadsheets_do(write, name, places):
    assert [example.where for example in read_examples(write(name, OTHER_SAVES[name])).examples] == places


def test_unicode_line_separators_do_not_end_a_row(write):
    [example] = read_examples(write("a.jsonl", '{"prompt": "a\u2028b\x85c"}')).examples
    assert example.messages[0]["content"] == "a\u2028b\x85c"


def test_a_cell_can_be_a_long_document(save):
    text = "word, " * 100_000 + "end"
    assert read_examples(save([{"prompt": text}], "csv")).examples[0].messages[0]["content"] == text


def test_a_missing_file_names_the_nearest(save):
    with pytest.raises(InputError, match=r"row\.jsonl: no such file. Did you mean 'rows\.jsonl'"):
        read_examples(save(ROWS).with_name("row.jsonl"))


@pytest.mark.parametrize("format", ["jsonl", "parquet", "arrow"])
@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS"])
def test_a_file_past_a_limit_is_refused(save, monkeypatch, format, limit):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(InputError, match="holds more than"):
        read_examples(save(ROWS, format))


def test_a_folder_of_splits_is_read_only_if_there_is_one(save):
    folder = save(ROWS, "arrow", "sums/train").parent
    assert read_examples(folder).examples == EXAMPLES
    save(ROWS, "arrow", "sums/test")
    with pytest.raises(InputError, match=r"holds the splits test, train\."):
        read_examples(folder)


def test_another_folder_is_refused_with_its_contents(save):
    with pytest.raises(InputError, match=r"Give one file; it holds rows\.csv"):
        read_examples(save(ROWS, "csv").parent)


def test_a_lone_arrow_file_is_read(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    assert read_examples(tmp_path / "a.arrow").examples == EXAMPLES


def test_arrow_types_become_json_values(tmp_path):
    columns = {
        "day": ([datetime.date(2024, 1, 2)], "2024-01-02"),
        "price": ([decimal.Decimal("1.50")], "1.50"),
        "blob": ([b"\xff"], "/w=="),
        "gap": ([math.nan], None),
        "single": (pa.array([0.1], pa.float32()), 0.1),
        "category": (pa.array(["x"]).dictionary_encode(), "x"),
        "map": (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), {"a": 1}),
    }
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"prompt": ["q"]} | {name: pair[0] for name, pair in columns.items()}), path)
    assert read_examples(path).examples[0].metadata == {name: pair[1] for name, pair in columns.items()}


def test_arrow_json_columns_are_unpacked(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"prompt": ["q", "r"], "answer": pa.array(['"025"', "27"], pa.json_())}), path)
    assert [example.label for example in read_examples(path).examples] == ["025", 27]


def test_reading_text_imports_nothing_heavy(save):
    script = (
        "import pathlib, sys; from milepost.data import read_examples;"
        "read_examples(pathlib.Path(sys.argv[1])); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, save(ROWS)], text=True).split()
    assert not {"torch", "transformers", "pandas", "datasets", "pyarrow"}.intersection(modules)


def arrow_stream(**columns):
    table = pa.table(columns)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def replace_number(content, old, new, width):
    old, new = (number.to_bytes(width, "little") for number in (old, new))
    assert content.count(old) == 1
    return content.replace(old, new)


def test_a_damaged_offset_in_an_arrow_file_is_not_followed(write):
    content = replace_number(arrow_stream(prompt=["a" * 77, "b"]), 77, 2**31 - 1, width=4)
    with pytest.raises(InputError, match=r"cannot read rows\.arrow from row 1 on .*offset"):
        read_examples(write("rows.arrow", content))


def test_a_damaged_length_in_an_arrow_file_is_refused(write):
    # The batch's body is two offsets and the text.
    content = replace_number(arrow_stream(prompt=["a" * 800]), 8 + 800, 2**62, width=8)
    with pytest.raises(InputError, match=r"cannot read rows\.arrow from row 1 on"):
        read_examples(write("rows.arrow", content))


def test_rows_that_take_no_bytes_are_counted_before_they_are_made(write):
    with pytest.raises(InputError, match="holds more than 20,000,000 rows"):
        read_examples(write("rows.arrow", arrow_stream(prompt=pa.nulls(2**31 - 1))))


def test_a_parquet_page_that_fails_its_checksum_is_refused(write, tmp_path):
    pq.write_table(
        pa.Table.from_pylist(ROWS), path := tmp_path / "rows", compression="none", write_page_checksum=True
    )
    with pytest.raises(InputError, match="checksum"):
        read_examples(write("rows.parquet", path.read_bytes().replace(b"1,000", b"7,000")))


def test_the_limit_on_nesting_holds_in_a_json_column(tmp_path):
    answers = pa.array(["[" * 600 + "]" * 600], pa.json_())
    pq.write_table(pa.table({"prompt": ["Hi"], "answer": answers}), path := tmp_path / "rows.parquet")
    with pytest.raises(InputError, match="row 1: values are nested more than 100 levels"):
        read_examples(path)


@pytest.mark.parametrize(
    "files",
    ['[{"filename": "\\u0000"}]', '[{"filename": "\\ud83d"}]', "[" * 5000],
    ids=["null", "half a character", "deep"],
)
def test_a_damaged_index_of_a_folder_is_refused(save, files):
    folder = save(ROWS, "arrow")
    (folder / "state.json").write_text(f'{{"_data_files": {files}}}')
    with pytest.raises(InputError, match="does not list the data files"):
        read_examples(folder)


def test_a_damaged_type_in_an_arrow_file_is_refused(write):
    prices = pa.array([150], pa.decimal128(3, 0)).view(pa.decimal128(3, 100_000))
    with pytest.raises(InputError, match=r"cannot read rows\.arrow from row 1 on"):
        read_examples(write("rows.arrow", arrow_stream(prompt=["Hi"], price=prices)))
