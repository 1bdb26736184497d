from pathlib import Path

from milepost.data import Skipped, describe_skipped


def test_rows_are_counted_by_reason_and_named():
    skipped = [
        Skipped("line 2", "empty label"),
        Skipped("line 5", "too long"),
        Skipped("line 9", "empty label"),
    ]
    assert describe_skipped(Path("a.jsonl"), skipped) == (
        "a.jsonl: skipped 3 rows; empty label: 2 (line 2, line 9); too long: 1 (line 5)."
    )


def test_the_message_stays_short():
    message = describe_skipped(Path("a.csv"), [Skipped(f"row {n}", "empty label") for n in range(5000)])
    assert "empty label: 5,000" in message
    assert "and 4,990 more" in message
    assert len(message) < 200
