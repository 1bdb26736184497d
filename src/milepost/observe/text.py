"""Showing text from users and models without letting it command the terminal."""

import errno
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any, TextIO

import numpy as np

# Control characters but tab and newline, Unicode's line breaks and direction overrides, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, in the form that JSON reads back."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def print_text(text: str, stream: TextIO) -> None:
    """Print and flush. What the encoding lacks is spelled out too. Losing the reader is no failure."""
    encoding = stream.encoding or "utf-8"
    try:
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            _discard_unwritten(stream)
        else:
            discard_output(stream)


def _discard_unwritten(stream: TextIO) -> None:
    """A full disk may have room again for the next line."""
    with open(os.dup(stream.fileno()), "wb") as log:
        discard_output(stream)
        stream.flush()
        os.dup2(log.fileno(), stream.fileno())


def discard_output(stream: TextIO) -> None:
    """For a closed pipe or terminal. Python flushes once more as it exits, and would complain then."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def json_line(record: Mapping[str, Any]) -> bytes:
    """One line of strict JSON in UTF-8. NaN and infinity become null; dates and the like become text."""
    return f"{printable(json.dumps(_strict(record), ensure_ascii=False))}\n".encode()


def joined(line: bytes, other: bytes) -> bytes:
    """Two lines of one JSON object each, as one."""
    return b"%b, %b" % (line.removesuffix(b"}\n"), other.removeprefix(b"{"))


def _strict(value: object) -> object:
    match value:
        case np.ndarray() if value.dtype.kind in "iuf" and np.isfinite(value).all():
            return value.tolist()
        case np.ndarray() | np.generic():
            return _strict(value.tolist())
        case float():
            return value if math.isfinite(value) else None
        case str() | int() | None:
            return value
        case Mapping():
            return {str(key): _strict(item) for key, item in value.items()}
        case list() | tuple():
            return [_strict(item) for item in value]
        case _:
            return str(value)
