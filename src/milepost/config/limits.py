"""Bounds on any setting, so that it can be shown in a message and saved in the run's folder."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath

MAX_DEPTH = 32
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep. Flatten it."
TOO_LARGE = "holds a whole number of more than 64 bits. Give a smaller one."
_NOT_UTF8 = re.compile("[\ud800-\udfff]")
"""Python's stand-ins for such bytes in an argument or a file's name."""


def limit_problems(value: object, key: str = "", depth: int = 0) -> Iterator[str]:
    """They repeat no value, since it may be huge or a secret."""
    if depth > MAX_DEPTH:
        yield f"{key} {TOO_DEEP}"
    elif isinstance(value, int) and value.bit_length() > 64:
        yield f"{key} {TOO_LARGE}"
    elif isinstance(value, str | PurePath) and _NOT_UTF8.search(str(value)):
        yield f"{key} holds bytes that are not UTF-8. Type it again, or rename the file or folder."
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from limit_problems([name, item], f"{key}.{name}" if key else str(name), depth)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from limit_problems(item, key, depth + 1)
