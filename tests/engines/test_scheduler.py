"""The scheduler against a cache that holds, in place of keys and values, what they were computed from."""

from dataclasses import replace

import numpy as np
import pytest

from milepost.engines.native.pages import PAGE_TOKENS, PagePool
from milepost.engines.native.scheduler import Scheduler
from milepost.engines.native.sequence import Scoring, Sequence
from tests.support.models import request


@pytest.mark.parametrize("seed", range(40))
def test_every_token_sees_its_own_context_and_no_page_leaks(seed):
    rng = np.random.default_rng(seed)
    pool = PagePool(int(rng.integers(8, 40)))
    max_running, prefill_tokens = int(rng.integers(1, 12)), int(rng.integers(1, 80))
    keep_context, opening = seed % 2 == 1, rng.integers(0, 2, 80)
    adapters, cache, live = 1 + seed % 3, {}, []
    scheduler = Scheduler(pool, max_running, prefill_tokens, keep_context, adapters)

    def content(sequence, end):
        return sequence.context_version, sequence.adapter, sequence.tokens[:end]

    def cells(sequence, start, end):
        """Each holds the oldest version that went into it, its adapter and its tokens."""
        assert keep_context or sequence.context_version == scheduler.versions[sequence.adapter]
        for position in range(start, end):
            page, offset = divmod(position, PAGE_TOKENS)
            yield (sequence.pages[page], offset), content(sequence, position + 1)

    for turn in range(20_000):
        if turn < 100 and rng.random() < 0.15:
            prompt = [
                *opening[: rng.choice([16, 32, rng.integers(1, 80)])],
                *rng.integers(0, 2, rng.integers(0, 2)),
            ]
            for _ in range(rng.integers(1, 5)):
                first_turn = request(prompt, max_new_tokens=int(rng.integers(1, 45)))
                live.append(Sequence(replace(first_turn, adapter=int(rng.integers(adapters)))))
                scheduler.add(live[-1])
            if rng.random() < 0.5:
                live.append(Scoring("score", np.int32([*prompt, 1]), int(rng.integers(1, len(prompt) + 1))))
                scheduler.add(live[-1])
        if turn < 200 and rng.random() < 0.01:
            scheduler.forget_cache()
            cache.clear()
        if turn < 200 and rng.random() < 0.02:
            changed = int(rng.integers(adapters))
            scheduler.change_version(scheduler.versions[changed] + 1, changed)
        if live and rng.random() < 0.02:
            scheduler.remove(live.pop(rng.integers(len(live))))
        if not live:
            if turn >= 100:
                break
            continue

        batch = scheduler.next_batch()
        assert 0 < batch.rows <= max_running + prefill_tokens
        assert sum(bool(sequence.pages) for sequence in live) <= max_running
        rows = [cell for chunk in batch.chunks for cell in cells(*chunk)]
        assert len(dict(rows)) == batch.rows
        assert all(end > start for _, start, end in batch.chunks)
        assert (order := [adapter for _, (_, adapter, _) in rows]) == sorted(order)
        cache.update(rows)
        for sequence, _, end in batch.chunks:
            assert all(cache[slot] == held for slot, held in cells(sequence, 0, end))
        for source, target in batch.page_copies:
            cache.update({(target, n): cache.get((source, n)) for n in range(PAGE_TOKENS)})
        scored = [(s, n) for s, positions in batch.scoring for n in range(positions.start, positions.stop)]
        for (scoring, position), row in zip(scored, batch.scoring_rows, strict=True):
            assert rows[row][1] == (scheduler.versions[0], 0, scoring.tokens[: position + 1])
            scoring.scores[position] = scheduler.versions[0] + 1
            if position == len(scoring.tokens) - 1:
                assert set(scoring.completion("length").sampled.logprobs) == {scheduler.versions[0] + 1}
                scheduler.remove(scoring)
                live.remove(scoring)
        for sequence, row in zip(batch.drawing, batch.drawing_rows, strict=True):
            assert rows[row][1] == content(sequence, None)
            assert sequence.drawn or sequence.context_version in (
                scheduler.versions[sequence.adapter],
                sequence.request.kept_version,
            )
            sequence.expect(row, scheduler.versions[sequence.adapter])
            sequence.fill((int(rng.integers(0, 2)), 0.0, 0.0, None))
            if sequence.finish(str):
                scheduler.remove(sequence)
                live.remove(sequence)
                if len(sequence.tokens) < 80 and turn < 300:
                    next_turn = request([*sequence.tokens, 1], max_new_tokens=int(rng.integers(1, 30)))
                    next_turn = replace(next_turn, adapter=sequence.adapter)
                    live.append(Sequence(replace(next_turn, kept_version=sequence.context_version)))
                    scheduler.add(live[-1])

    assert not live
    assert pool.free == pool.size
