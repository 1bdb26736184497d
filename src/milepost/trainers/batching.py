"""From traces to micro-batches, in whichever way the model allows."""

from collections.abc import Iterable, Iterator, Sequence

from milepost.config import TrainConfig
from milepost.models import Architecture
from milepost.trace import Span, Trace
from milepost.trainers.balancing import deal
from milepost.trainers.packing import IDLE, MicroBatch, lay_out, pack
from milepost.trainers.sharing import arrange, separate

_ROUNDS_PER_BUBBLE = 4
"""Each pipeline stage after the first adds an idle round. With so many for each, those are a fifth of all."""


def micro_batches(
    traces: Sequence[Trace],
    config: TrainConfig,
    shape: Architecture,
    budget_tokens: int,
    stretched_tokens: int = 0,
) -> Iterable[MicroBatch]:
    if shape.packs(_have_images(traces)):
        return pack(arrange(traces, config), budget_tokens, stretched_tokens)
    return _padded(traces, budget_tokens, lanes=1)


def rounds_of(
    traces: Sequence[Trace],
    config: TrainConfig,
    shape: Architecture,
    budget_tokens: int,
    lanes: int,
    stretched_tokens: int = 0,
) -> list[list[MicroBatch]]:
    """A round has a micro-batch for each data-parallel lane."""
    if shape.packs(_have_images(traces)):
        wanted = max(1, _ROUNDS_PER_BUBBLE * (config.pipeline_ranks - 1))
        return deal(arrange(traces, config), budget_tokens, lanes, shape, stretched_tokens, wanted)
    batches = list(_padded(traces, budget_tokens, lanes))
    batches += [IDLE] * (-len(batches) % lanes)
    return [batches[start : start + lanes] for start in range(0, len(batches), lanes)]


def rows_of(batch: MicroBatch, shape: Architecture) -> int:
    """Those that pass through the model, with any padding."""
    if shape.packs(bool(batch.images)):
        return len(batch.tokens)
    positions = batch.segments.positions()
    return int((positions == 0).sum() * (positions.max() + 1))


def _padded(traces: Sequence[Trace], budget_tokens: int, lanes: int) -> Iterator[MicroBatch]:
    """Whole sequences of like length, which fit the budget even when padded to the longest."""
    apart = separate(traces)
    paths = sorted((leaf.path() for trace in apart for leaf in trace.leaves), key=_length, reverse=True)
    cuts, start = [], 0
    while start < len(paths):
        count = max(1, min(budget_tokens // _length(paths[start]), -(-len(paths) // lanes)))
        cuts.append([span for path in paths[start : start + count] for span in path])
        start += count
    return lay_out(apart, cuts)


def _have_images(traces: Sequence[Trace]) -> bool:
    return any(span.images for trace in traces for span in trace.spans())


def _length(path: list[Span]) -> int:
    return sum(len(span.tokens) for span in path)
