"""Rows that a user's function makes, as `file.py:function`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from milepost.content import is_image, read_image
from milepost.data.row import Row
from milepost.errors import InputError
from milepost.runtime.tracebacks import user_traceback
from milepost.runtime.user_code import load_callable


def is_function(path: Path) -> bool:
    return ".py:" in path.name and not path.exists()


def function_rows(path: Path) -> Iterator[Row]:
    function = load_callable(str(path))
    try:
        for number, cells in enumerate(function(), 1):
            yield _row(f"row {number}", cells)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"must take no arguments and return rows. It failed:\n{user_traceback(error)}"
        ) from None


def _spell_image(value: object) -> str:
    if isinstance(value, Path):
        return str(value.absolute())
    if not isinstance(value, bytes) and not is_image(value):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return read_image(value).url


def _row(where: str, cells: object) -> Row:
    """The trip through JSON makes it what a file would have given."""
    if not isinstance(cells, Mapping):
        raise InputError(
            f'{where} is of type {type(cells).__name__}. Give a dict, such as {{"prompt": "Hi"}}.'
        )
    try:
        values = json.loads(json.dumps(dict(cells), default=_spell_image))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where}: {error}. Give only images, and what JSON can hold.") from None
    return Row(where, values)
