"""Packs traces into micro-batches: trees laid out depth first, with each span once and no padding."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from milepost.images import Images, moved
from milepost.kernels import Segments, starts_of
from milepost.trace import Ints, Routes, Span, Trace


@dataclass(frozen=True)
class MicroBatch:
    tokens: Ints
    segments: Segments
    # The rest has one entry per sampled token that this micro-batch trains.
    targets: Ints
    target_rows: Ints
    """The row that predicts the token."""
    places: Ints
    """The token's index among the sampled tokens of all the traces."""
    temperatures: list[float]
    kept: list[Ints | None]
    routes: Routes | None = None
    """For each row, the experts to replay."""
    images: Images = ()
    """Placed by row."""
    is_idle: bool = False


_NONE, _ZERO, _ONE = (np.array(values, dtype=np.int32) for values in ([], [0], [1]))
IDLE = MicroBatch(
    _ZERO, Segments(_ONE, _ZERO, _ZERO, _ZERO, 1, _ONE), _NONE, _NONE, _NONE, [], [], is_idle=True
)
"""One row that trains nothing, for a rank that has no work but must take part in a pass."""


def most_tokens(budget_tokens: int, stretched_tokens: int, shared_tokens: int) -> int:
    """For a micro-batch that is to take one more sequence, and holds `shared_tokens` of it already.

    While those are half of it, it may pass the budget: a new one would spend most of its time repeating them.
    """
    return max(budget_tokens, min(stretched_tokens, 2 * shared_tokens))


def pack(traces: Sequence[Trace], budget_tokens: int, stretched_tokens: int = 0) -> Iterator[MicroBatch]:
    """Every sampled token is trained in exactly one micro-batch.

    A tree over the budget is split between its leaves, and the parts repeat the prefix that they share.
    A micro-batch exceeds `most_tokens` only if it is a single sequence.
    """
    return lay_out(traces, _cut(traces, budget_tokens, stretched_tokens))


def lay_out(traces: Sequence[Trace], cuts: Iterable[list[Span]]) -> Iterator[MicroBatch]:
    """A cut lists parents first. A sampled span is trained in the first cut that holds it."""
    untrained, count = {}, 0
    for trace in traces:
        for span, _ in trace.sampled_spans():
            if span in untrained:
                raise ValueError("a sampled span belongs to one trace")
            untrained[span] = count
            count += len(span.tokens)
    for spans in cuts:
        if places := {span: untrained.pop(span) for span in spans if span in untrained}:
            yield _lay_out(spans, places)


def _cut(traces: Sequence[Trace], budget_tokens: int, stretched_tokens: int) -> Iterator[list[Span]]:
    trees: dict[Span, list[list[Span]]] = defaultdict(list)
    for path in (leaf.path() for trace in traces for leaf in trace.leaves):
        trees[path[0]].append(path)

    spans: dict[Span, None] = {}
    size = 0
    for paths in trees.values():
        tree = list(dict.fromkeys(span for path in paths for span in path))
        for piece in [tree] if _size(tree) <= budget_tokens else paths:
            shared = _size([span for span in piece if span in spans])
            if spans and size + _size(piece) - shared > most_tokens(budget_tokens, stretched_tokens, shared):
                yield list(spans)
                spans, size = {}, 0
            size += _size([span for span in piece if span not in spans])
            spans |= dict.fromkeys(piece)
    yield list(spans)


def _size(spans: list[Span]) -> int:
    return sum(len(span.tokens) for span in spans)


def _lay_out(spans: list[Span], places: dict[Span, int]) -> MicroBatch:
    children: dict[Span | None, list[Span]] = defaultdict(list)
    for span in spans:
        children[span.parent].append(span)

    # For each span, the row of every position up to its end. A leaf's last token predicts nothing: no row.
    path_rows: dict[Span | None, Ints] = {None: np.empty(0, dtype=np.int32)}
    tokens: dict[Span, Ints] = {}
    subtree_ends: dict[Span | None, int] = {}
    stack, rows = children[None][::-1], 0
    while stack:
        span = stack.pop()
        tokens[span] = span.tokens if children[span] else span.tokens[:-1]
        own_rows = np.arange(rows, rows + len(tokens[span]), dtype=np.int32)
        path_rows[span] = np.concatenate([path_rows[span.parent], own_rows])
        subtree_ends[span] = rows = rows + len(own_rows)
        stack += children[span][::-1]
    for span in reversed(tokens):
        subtree_ends[span.parent] = max(subtree_ends.get(span.parent, 0), subtree_ends[span])

    laid = [span for span in tokens if len(tokens[span])]
    columns = [(len(tokens[span]), len(path_rows[span.parent]), subtree_ends[span]) for span in laid]
    lengths, first_positions, ends = np.array(columns, dtype=np.int32).T
    table = np.concatenate([path_rows[span] for span in laid])
    trained = [(span, span.sampled) for span in places if span.sampled]
    return MicroBatch(
        tokens=np.concatenate(list(tokens.values())),
        segments=Segments(lengths, first_positions, starts_of(first_positions + lengths), table, 1, ends),
        targets=np.concatenate([span.tokens for span in places]),
        target_rows=np.concatenate(
            [path_rows[span][len(path_rows[span.parent]) - 1 :][: len(span.tokens)] for span in places]
        ),
        places=np.concatenate(
            [start + np.arange(len(span.tokens), dtype=np.int32) for span, start in places.items()]
        ),
        temperatures=[t for span, sampled in trained for t in [sampled.temperature] * len(span.tokens)],
        kept=[ids for span, sampled in trained for ids in sampled.kept or [None] * len(span.tokens)],
        routes=_routes_of(tokens),
        images=tuple(
            placed
            for span, row in zip(laid, starts_of(lengths).tolist(), strict=False)
            for placed in moved(span.images, row)
        ),
    )


def _routes_of(rows: dict[Span, Ints]) -> Routes | None:
    if all(span.routes is None for span in rows):
        return None
    parts = [span.routes[: len(own)] for span, own in rows.items() if span.routes is not None]
    if sum(map(len, parts)) != sum(map(len, rows.values())):
        raise ValueError("some of a batch's tokens have experts to replay, and others have none")
    return np.concatenate(parts)
