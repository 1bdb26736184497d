"""Cuts a batch into rounds of micro-batches, one for each data-parallel lane.

Ranks wait for each other in every layer, so a round takes as long as its dearest micro-batch.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from milepost.models import Architecture
from milepost.trace import Span, Trace
from milepost.trainers.packing import IDLE, MicroBatch, lay_out, most_tokens


class Size(NamedTuple):
    tokens: int
    cost: int
    """Multiplications in a forward pass."""


class _Path(NamedTuple):
    spans: list[Span]
    alone: Size
    added: Size
    """Beyond what it shares with the path before it."""


def size_of(shape: Architecture, first_position: int, tokens: int) -> Size:
    """Each token meets its weights, and the keys and values of all before it."""
    pairs = tokens * (2 * first_position + tokens + 1) // 2
    return Size(
        tokens,
        tokens * shape.active_parameters + pairs * 2 * shape.layers * shape.query_heads * shape.head_dim,
    )


def deal(
    traces: Sequence[Trace],
    budget_tokens: int,
    lanes: int,
    shape: Architecture,
    stretched_tokens: int = 0,
    wanted_rounds: int = 1,
) -> list[list[MicroBatch]]:
    """The fewest rounds that the budget allows, or up to those wanted, with the dearest as cheap as can be.

    Cuts fall between neighbouring leaves, so each repeats at most one prefix.
    """
    paths = _depth_first(traces, shape)
    if not paths:
        return []
    cut_at = partial(_cut, paths, budget_tokens, stretched_tokens)
    fewest = cut_at(sum(path.alone.cost for path in paths))
    most, ceiling = max(-(-len(fewest) // lanes), wanted_rounds) * lanes, max(cost for _, cost in fewest)
    # A thousand steps between nothing and the dearest that a micro-batch can be are fine enough.
    limits = [ceiling * step // 1000 for step in range(1001)]
    limit = limits[bisect_left(limits, True, key=lambda limit: len(cut_at(limit)) <= most)]

    dearest_first = sorted(cut_at(limit), key=lambda cut: -cut[1])
    cuts = (list(dict.fromkeys(span for path in cut for span in path.spans)) for cut, _ in dearest_first)
    batches = list(lay_out(traces, cuts))
    batches += [IDLE] * (-len(batches) % lanes)
    return [batches[start : start + lanes] for start in range(0, len(batches), lanes)]


def _depth_first(traces: Sequence[Trace], shape: Architecture) -> list[_Path]:
    numbers: dict[Span, int] = {}
    sizes: dict[Span | None, Size] = {None: Size(0, 0)}
    leaves = [leaf for trace in traces for leaf in trace.leaves]
    for span in dict.fromkeys(span for leaf in leaves for span in leaf.path()):
        numbers[span], before = len(numbers), sizes[span.parent]
        own = size_of(shape, before.tokens, len(span.tokens))
        sizes[span] = Size(before.tokens + own.tokens, before.cost + own.cost)

    paths: list[_Path] = []
    for spans in sorted((leaf.path() for leaf in leaves), key=lambda spans: [numbers[s] for s in spans]):
        shared = [a for a, b in zip(spans, paths[-1].spans if paths else [], strict=False) if a is b]
        alone, common = sizes[spans[-1]], sizes[shared[-1] if shared else None]
        paths.append(_Path(spans, alone, Size(alone.tokens - common.tokens, alone.cost - common.cost)))
    return paths


def _cut(
    paths: list[_Path], budget_tokens: int, stretched_tokens: int, most_cost: int
) -> list[tuple[list[_Path], int]]:
    """Runs of paths, with their costs. Only a lone path exceeds the limits."""
    cuts: list[tuple[list[_Path], int]] = []
    run: list[_Path] = []
    tokens = cost = 0
    for path in paths:
        room = most_tokens(budget_tokens, stretched_tokens, path.alone.tokens - path.added.tokens)
        if run and (tokens + path.added.tokens > room or cost + path.added.cost > most_cost):
            cuts.append((run, cost))
            run = []
        tokens, cost = (tokens + path.added.tokens, cost + path.added.cost) if run else path.alone
        run.append(path)
    return [*cuts, (run, cost)]
