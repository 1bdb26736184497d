"""JSON and JSONL, told apart by what the text holds."""

import json
import re
from collections.abc import Iterator
from typing import Any

from milepost.data.limits import TOO_DEEP
from milepost.data.row import Row, is_turn
from milepost.errors import InputError

# Python writes a missing number as NaN.
DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
# Joining files leaves their byte order marks between the lines.
VALUE_START = re.compile(r"[^\s\ufeff]")


def json_rows(text: str) -> Iterator[Row]:
    values = list(_top_level_values(text))
    if len(values) == 1 and (array := _array_of_rows(values[0][1])) is not None:
        values = [(f"row {number}", value) for number, value in enumerate(array, start=1)]
    for where, value in values:
        if not isinstance(value, dict):
            raise InputError(f'{where}: not an object. Write each row as {{"prompt": ..., "answer": ...}}.')
        yield Row(where, value)


def _top_level_values(text: str) -> Iterator[tuple[str, Any]]:
    line, start, end = 1, 0, 0
    while match := VALUE_START.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            excerpt = text[max(start, error.pos - 20) : error.pos + 20]
            raise InputError(
                f"line {line}: the JSON that starts here breaks at line {error.lineno}, column {error.colno} "
                f"({error.msg.removesuffix(' at')}), near {excerpt!r}. "
                "Fix or remove it: JSON has double quotes and doubled backslashes, "
                "and no comments or trailing commas."
            ) from None
        except RecursionError:
            raise InputError(f"line {line}: {TOO_DEEP}") from None
        except ValueError:
            raise InputError(f"line {line}: a number has too many digits. Put it in quotes.") from None
        yield f"line {line}", value


def _array_of_rows(document: Any) -> list[Any] | None:
    """The document if it is an array, or the array under its only key."""
    if isinstance(document, list):
        return document
    if isinstance(document, dict) and len(document) == 1:
        [inner] = document.values()
        # {"messages": [...]} has the same shape, but it is one row.
        if isinstance(inner, list) and not any(map(is_turn, inner[:1])):
            return inner
    return None
