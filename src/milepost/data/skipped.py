"""Rows that are left out of a run, and the message that owns up to them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from milepost.data.listing import listing


@dataclass(frozen=True)
class Skipped:
    where: str
    reason: str
    """A constant phrase such as "empty label": rows are counted by it."""


def describe_skipped(path: Path, skipped: Sequence[Skipped]) -> str:
    """Count the skipped rows by reason, and name the first few of each."""
    places = defaultdict(list)
    for row in skipped:
        places[row.reason].append(row.where)
    reasons = [f"{reason}: {len(rows):,} ({listing(rows, limit=10)})" for reason, rows in places.items()]
    total = f"{path}: skipped {len(skipped):,} {'row' if len(skipped) == 1 else 'rows'}"
    return "; ".join([total, *reasons]) + "."
