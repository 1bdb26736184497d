"""Against a formula over each whole sequence."""

import numpy as np
import pytest
import torch

from milepost.trainers.megatron import sparse
from milepost.trainers.packing import pack
from milepost.trainers.sequence import SequenceSplit
from tests.support.models import random_traces

(BATCH,) = pack(random_traces(np.random.default_rng(0), roots=2, longest=12), 10**6)
SEGMENTS, ROWS = BATCH.segments, len(BATCH.tokens)


def path_of(row):
    segment = np.searchsorted(SEGMENTS.first_rows(), row, side="right") - 1
    return SEGMENTS.table[SEGMENTS.table_starts[segment] :][: SEGMENTS.positions()[row] + 1].tolist()


@pytest.mark.parametrize("chunk_bytes", [1, 2**28])
@pytest.mark.parametrize("count", [5, 1000])
def test_each_row_attends_to_the_best_of_its_own_context(monkeypatch, device, count, chunk_bytes):
    monkeypatch.setattr(sparse, "_CHUNK_BYTES", chunk_bytes)
    torch.manual_seed(0)
    index, shares, keys = (torch.randn(ROWS, *shape, device=device) for shape in ((32, 4), (32,), (4,)))
    queries, latents = (
        torch.randn(ROWS, *shape, device=device, requires_grad=True) for shape in ((3, 8), (8,))
    )
    parts = []
    for rank in range(3):
        rows = SequenceSplit(None, rank, 3).own_rows(ROWS)
        parts.append(sparse.Contexts(SEGMENTS, rows, device).choose(index[rows], shares[rows], keys, count))
    actual = sparse.attend(queries, latents, torch.cat(parts)[:ROWS], 6, 0.3)

    expected = []
    for row in range(ROWS):
        scores = shares[row] @ (index[row] @ keys[path := path_of(row)].T).relu()
        seen = latents[path][scores.argsort(descending=True)[:count]]
        expected.append((0.3 * queries[row] @ seen.T).softmax(-1) @ seen[:, :6])
    expected, weights = torch.stack(expected), torch.randn_like(actual)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(own, (queries, latents), weights) for own in (actual, expected))
    )
