import numpy as np
import pytest

from milepost.trace import Span, Trace
from milepost.trainers.packing import pack
from tests.support.models import random_traces, sampled_span


@pytest.mark.parametrize("seed", range(30))
def test_each_sampled_token_is_trained_once_on_its_own_context(seed):
    rng = np.random.default_rng(seed)
    traces, budget = random_traces(rng, longest=12), int(rng.integers(1, 150))
    traces = [traces[index] for index in rng.permutation(len(traces))]
    expected = []
    for span, _ in (pair for trace in traces for pair in trace.sampled_spans()):
        path = np.concatenate([part.tokens for part in span.path()]).tolist()
        expected += [path[: end + 1] for end in range(len(path) - len(span.tokens), len(path))]

    trained = []
    for batch in pack(traces, budget, stretched := int(rng.choice([0, 40]))):
        segments = batch.segments
        owners, positions = np.arange(len(segments.lengths)).repeat(segments.lengths), segments.positions()
        contexts = [
            segments.slots(owner, np.arange(end + 1)) for owner, end in zip(owners, positions, strict=True)
        ]
        assert len(batch.tokens) <= max(budget, stretched) or positions.tolist() == list(
            range(len(positions))
        )
        for key, end in enumerate(segments.subtree_ends[owners]):
            assert [row for row, context in enumerate(contexts) if key in context] == list(range(key, end))
        for place, row, target in zip(batch.places, batch.target_rows, batch.targets, strict=True):
            trained.append((place, [*batch.tokens[contexts[row]], target]))
    assert sorted(trained) == list(enumerate(expected))


def test_packing_goes_by_spans_and_not_by_equal_text():
    roots = [Span(np.int32([5, 6, 7])), Span(np.int32([5, 6, 7]))]
    (batch,) = pack([Trace((sampled_span([8, 9], root),)) for root in roots for _ in range(3)], 100)
    assert batch.tokens.tolist() == [5, 6, 7, 8, 8, 8] * 2


def test_an_end_token_that_is_also_the_pad_token_is_seen_and_trained():
    (batch,) = pack([Trace((sampled_span([7, 2], Span(np.int32([5, 2, 6]))),))], 100)
    assert batch.tokens.tolist() == [5, 2, 6, 7]
    assert (batch.target_rows.tolist(), batch.targets.tolist()) == ([2, 3], [7, 2])
