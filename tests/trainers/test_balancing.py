import numpy as np
import pytest

from milepost import InputError
from milepost.models import Pretrained
from milepost.trace import Span, Trace
from milepost.trainers.balancing import deal
from milepost.trainers.packing import pack
from milepost.trainers.sequence import SequenceSplit, check_heads, split_targets
from tests.support.models import random_tokens, random_traces, sampled_span


@pytest.fixture(scope="module")
def shape(tiny):
    return Pretrained(str(tiny)).architecture


def cost(batch, shape):
    """Row by row: every weight, and a key and a value for each position up to the row's own."""
    per_key = 2 * shape.layers * shape.query_heads * shape.head_dim
    return sum(
        shape.parameters + per_key * (position + 1) for position in batch.segments.positions().tolist()
    )


def contexts(batches):
    """Each trained token's place, with the token itself, the one before it and that one's position."""
    return sorted(
        (place, target, batch.tokens[row], batch.segments.positions()[row])
        for batch in batches
        for place, target, row in zip(batch.places, batch.targets, batch.target_rows, strict=True)
    )


def replies(rng, prompt_tokens, lengths):
    prompt = Span(random_tokens(rng, prompt_tokens))
    return [Trace((sampled_span(random_tokens(rng, length), prompt),)) for length in lengths]


@pytest.mark.parametrize("seed", range(25))
def test_every_token_is_dealt_once_in_its_context_and_within_the_budget(shape, seed):
    rng = np.random.default_rng(seed)
    traces, budget, lanes = (
        random_traces(rng, roots=4),
        int(rng.choice([1, 120, 400, 10**6])),
        int(rng.integers(1, 6)),
    )
    traces = [traces[n] for n in rng.permutation(len(traces))]
    rounds = deal(traces, budget, lanes, shape)
    batches = [batch for batches in rounds for batch in batches]
    assert {len(batches) for batches in rounds} == {lanes}
    assert contexts(batches) == contexts(pack(traces, 10**6))
    for batch in batches:
        is_one_sequence = len(batch.tokens) == batch.segments.positions().max() + 1
        assert len(batch.tokens) <= budget or is_one_sequence
    if budget == 10**6:
        assert len(rounds) == 1


@pytest.mark.parametrize(
    ("prompt", "reply", "stretched", "rows"),
    [
        (1000, 11, 5000, [1080]),
        (1000, 11, 1050, [1040] * 2),
        (1000, 11, 0, [1010] * 8),
        (10, 401, 5000, [410] * 8),
    ],
)
def test_the_budget_stretches_only_to_save_repeating_a_long_prompt(shape, prompt, reply, stretched, rows):
    traces = replies(np.random.default_rng(0), prompt, [reply] * 8)
    dealt = [batch for (batch,) in deal(traces, 500, 1, shape, stretched)]
    for batches in (dealt, list(pack(traces, 500, stretched))):
        assert [len(batch.tokens) for batch in batches] == rows
        assert contexts(batches) == contexts(pack(traces, 10**6))


def test_lanes_get_equal_cost_and_not_equal_tokens(shape):
    rng = np.random.default_rng(0)
    traces = replies(rng, 8, [400] * 8) + replies(rng, 8, [20] * 160)
    ((long, short),) = deal(traces, 10**6, 2, shape)
    costs, tokens = (
        [cost(batch, shape) for batch in (long, short)],
        sorted(len(b.tokens) for b in (long, short)),
    )
    assert max(costs) < 1.15 * min(costs)
    assert tokens[1] > 1.5 * tokens[0]


def test_one_group_is_spread_over_all_lanes_with_its_prompt_once_on_each(shape):
    (batches,) = deal(replies(np.random.default_rng(0), 100, [11] * 8), 10**6, 4, shape)
    assert [len(batch.tokens) for batch in batches] == [120] * 4


def test_long_tailed_replies_leave_lanes_little_idle_time(shape):
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(64), 1, (64, 8)), 1, 500).astype(int)
    rounds = deal([trace for group in lengths for trace in replies(rng, 50, group)], 4096, 4, shape)
    costs = np.array([[cost(batch, shape) for batch in batches] for batches in rounds])
    assert costs.mean(axis=1).sum() > 0.88 * costs.max(axis=1).sum()


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_a_sequences_ranks_each_hold_their_part_of_the_rows_and_its_targets(ranks):
    (batch,) = pack(random_traces(np.random.default_rng(ranks)), 10**6)
    parts = split_targets(batch, ranks)
    assert contexts(parts) == contexts([batch])
    for rank, part in enumerate(parts):
        rows = SequenceSplit(None, rank, ranks).own_rows(len(batch.tokens))
        assert len(rows) == np.ceil(len(batch.tokens) / ranks)
        assert set(part.target_rows) <= set(rows)


def test_heads_that_cannot_be_dealt_are_refused_with_the_counts_that_can(shape):
    with pytest.raises(InputError, match=r"train\.sequence_ranks is 3.*one of: 1, 2, 4\."):
        check_heads(shape, 3)
