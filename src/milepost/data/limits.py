"""Bounds on a data file, which is held in memory whole."""

from typing import Any

from milepost.errors import InputError

MAX_BYTES = 4 * 2**30
MAX_ROWS = 20_000_000
MAX_DEPTH = 100
TOO_DEEP = f"values are nested more than {MAX_DEPTH} levels deep. Flatten them."


def check_size(*, size: int = 0, rows: int = 0) -> None:
    if size > MAX_BYTES:
        raise InputError(f"holds more than {MAX_BYTES // 2**30} GiB. Drop unused columns, or take a sample.")
    if rows > MAX_ROWS:
        raise InputError(f"holds more than {MAX_ROWS:,} rows. Take a sample.")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            child for item in containers for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True
