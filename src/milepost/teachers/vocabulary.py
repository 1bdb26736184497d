"""A teacher is handed ids, not text, so every id must mean to it what it means to the student."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from milepost.errors import InputError
from milepost.trace import Span, Trace


def check_pieces(teacher: str, ours: Mapping[int, str], theirs: Mapping[int, str]) -> None:
    if differing := sorted(n for n in ours.keys() | theirs.keys() if ours.get(n) != theirs.get(n)):
        first = differing[0]
        meanings = [repr(pieces[first]) if first in pieces else "nothing" for pieces in (theirs, ours)]
        raise InputError(
            f"distill.teacher: {teacher} has another vocabulary than model.path. {len(differing):,} ids "
            f"differ: {first} is {meanings[0]} to it, and {meanings[1]} to the student. "
            "Choose a teacher with the student's tokenizer."
        )


def within(trace: Trace, vocab_size: int) -> Trace:
    """With 0 for each id of the student's padding that a teacher lacks. No text has such an id."""
    if all(span.tokens.max() < vocab_size for span in trace.spans()):
        return trace
    copies: dict[Span | None, Span] = {}
    for span in trace.spans():
        tokens = np.where(span.tokens < vocab_size, span.tokens, 0)
        copies[span] = replace(span, tokens=tokens, parent=copies.get(span.parent))
    return Trace(tuple(copies[leaf] for leaf in trace.leaves))
