"""A file of any supported format to rows of JSON values. Callers put the path before an error's message."""

import difflib
from collections.abc import Iterator, Set
from pathlib import Path

from milepost.data.formats.delimited import delimited_rows
from milepost.data.formats.encoding import decode
from milepost.data.formats.function import function_rows, is_function
from milepost.data.formats.json_text import json_rows
from milepost.data.formats.saved_folder import shards
from milepost.data.limits import TOO_DEEP, check_size, is_too_deep
from milepost.data.row import Row, fold
from milepost.errors import InputError

PARQUET = b"PAR1"
ARROW = (b"ARROW1", b"\xff\xff\xff\xff")
UNREADABLE = {
    b"\x1f\x8b": "is compressed with gzip. Decompress it.",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Decompress it.",
    b"PK\x03\x04": "is a workbook or a zip archive. Save the sheet as CSV UTF-8, or unpack the archive.",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV UTF-8.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
}


def read_rows(path: Path, header_names: Set[str], takes_lines: bool = False) -> list[Row]:
    """At least one row. A table's header is known by holding one of `header_names`.

    If it `takes_lines`, a `.txt` file is never a table, since prompts have commas and braces of their own.
    """
    rows = []
    try:
        for row in _rows(path, header_names, takes_lines):
            if is_too_deep(row.cells):
                raise InputError(f"{row.where}: {TOO_DEEP}")
            rows.append(row)
            check_size(rows=len(rows))
    except OSError as error:
        raise InputError(f"cannot be read: {error}.") from None
    if not rows:
        raise InputError("holds no rows. Check the export that wrote it.")
    return rows


def _rows(path: Path, header_names: Set[str], takes_lines: bool) -> Iterator[Row]:
    if is_function(path):
        return function_rows(path)
    if path.is_dir():
        return _arrow_rows(shards(path))
    if not path.is_file():
        raise InputError(f"no such file. {_suggest_neighbour(path)}")
    check_size(size=path.stat().st_size)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith((PARQUET, *ARROW)):
        return _arrow_rows([path])
    for signature, problem in UNREADABLE.items():
        if start.startswith(signature):
            raise InputError(problem)

    suffix = path.suffix.lower()
    if suffix in (".parquet", ".arrow"):
        raise InputError(f"does not start as a {suffix} file does. Download or export it again.")
    text = decode(path.read_bytes())
    if takes_lines and suffix == ".txt":
        return _line_rows(text, header_names)
    if suffix in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith(("{", "[{", "[\n")):
        return json_rows(text)
    return delimited_rows(text, header_names)


def _line_rows(text: str, header_names: Set[str]) -> Iterator[Row]:
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and (number > 1 or fold(line) not in header_names):
            yield Row(f"line {number}", {"prompt": line})


def _arrow_rows(files: list[Path]) -> Iterator[Row]:
    # pyarrow is slow to import, and text files do not need it.
    from milepost.data.formats.arrow import arrow_rows

    return arrow_rows(files)


def _suggest_neighbour(path: Path) -> str:
    nearest = difflib.get_close_matches(path.name, [other.name for other in path.parent.glob("*")], n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else "Give the path of a local file or folder."
