"""Reading back and cutting a run's files of one row per line, which a kill may have torn."""

import json
from pathlib import Path
from typing import Any

from milepost.runtime import atomic


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [row for line in _whole_lines(path) if (row := parse_row(line))]


def cut_rows(path: Path, last_step: int, archive: Path) -> None:
    """Moves every line to the end of `archive` but the rows up to `last_step`. A torn last one is dropped."""
    if not path.exists():
        return
    kept: list[bytes] = []
    cut: list[bytes] = []
    for line in _whole_lines(path):
        row = parse_row(line)
        (kept if row and row["step"] <= last_step else cut).append(line)
    archived = _whole_lines(archive)
    if cut and archived[-len(cut) :] != cut:  # An earlier try may have been killed between the two writes.
        atomic.write_file(archive, b"".join(archived + cut))
    if len(content := b"".join(kept)) < path.stat().st_size:
        atomic.write_file(path, content)


def _whole_lines(path: Path) -> list[bytes]:
    return [line + b"\n" for line in path.read_bytes().split(b"\n")[:-1]] if path.is_file() else []


def parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
