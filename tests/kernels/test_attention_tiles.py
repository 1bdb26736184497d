"""The division of attention into tiles, against the keys that each token must see."""

import numpy as np
import pytest

from milepost.kernels import Segments, starts_of

tiles = pytest.importorskip("milepost.kernels.gpu.attention_tiles", reason="needs Triton")
PAGE = 16


def batch_of(tables, first_positions, lengths):
    starts = starts_of(np.int32(list(map(len, tables))))
    return Segments(
        np.int32(lengths), np.int32(first_positions), starts, np.int32(np.concatenate(tables)), PAGE
    )


def random_batch(rng):
    """Each sequence branches from an earlier one, and some have other pages before those that they share."""
    tables, pages = [np.arange(0)], iter(rng.permutation(40_000))
    for _ in range(rng.integers(1, 90)):
        parent = tables[rng.integers(len(tables))]
        start = parent[: rng.choice([len(parent), rng.integers(len(parent) + 1)])].tolist()
        tables.append(np.array(start + [next(pages) for _ in range(rng.choice([1, 3, 9, 150]))]))
        if rng.random() < 0.1:
            tables[-1][0] = next(pages)
    ends = np.array([PAGE * len(table) - rng.integers(PAGE) for table in tables[1:]])
    lengths = np.minimum(ends, rng.choice([1, 1, 1, 1, 2, 70], len(ends)))
    return batch_of(tables[1:], ends - lengths, lengths)


def walks(segments, cut, tokens):
    """Each token of each tile: its row, position and part, the tile's first key, and the slots walked."""
    for first_key, key_end, table_start, *columns in cut.tolist():
        keys = np.arange(first_key, key_end)
        slots = segments.table[table_start + keys // PAGE] * PAGE + keys % PAGE
        for row, position, part in np.reshape(columns, (3, tokens)).T:
            if position != tiles.NOBODY:
                yield row, position, part, first_key, slots


@pytest.mark.parametrize("seed", range(40))
def test_every_token_walks_its_own_keys_once_in_order_and_by_stretches(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    segments, tokens = random_batch(rng), int(rng.choice([1, 4, 21, 32]))
    monkeypatch.setattr(tiles, "MOST_PARTS", int(rng.choice([16, 128, 4096])))
    assert_complete(segments, *tiles.cut(segments, tokens), tokens)


@pytest.mark.parametrize("seed", range(10))
def test_tiles_are_carried_on_only_while_they_serve(seed):
    rng, own = np.random.default_rng(seed), iter(range(1000, 10_000))
    tables = [[*range(n % 3 * 100, n % 3 * 100 + 70), next(own)] for n in range(40)]
    positions, carried = 70 * PAGE + rng.integers(0, PAGE, 40), 0
    before = batch_of(tables, positions, [1] * 40)
    cut = tiles.cut(before, 8)
    for _ in range(24):
        positions, changed, change = positions + 1, rng.integers(40), rng.integers(8)
        if change == 0:
            tables[changed][rng.integers(70)] = next(own)
        elif change == 1:
            positions[changed] = rng.integers(100)
        for table, position in zip(tables, positions, strict=True):
            table += [next(own)] * int(position == PAGE * len(table))
        now = batch_of(tables, positions, [1] * 40)
        carried += bool(cut := tiles.carry_on(cut, before, now))
        cut, before = cut or tiles.cut(now, 8), now
        assert_complete(now, *cut, 8)
    assert carried > 8


def assert_complete(segments, wide, lone, tokens):
    parts, seen = {}, {}
    for row, position, part, first_key, slots in walks(segments, wide, tokens):
        if first_key + len(slots) > position:
            assert (first_key, row in seen) == (0, False)
            seen[row] = position, slots[: position + 1]
        else:
            assert part not in parts
            assert 0 <= part < tiles.MOST_PARTS
            assert len(slots) <= tiles.STRETCH
            assert first_key % tiles.STRETCH == len(slots) % tiles.KEYS == 0
            parts[part] = (row, position), first_key, slots
    for row, position, part, first_key, slots in walks(segments, lone, 1):
        handed = [parts.pop(part + n) for n in range(-(-first_key // tiles.STRETCH))]
        assert [own[:2] for own in handed] == [
            ((row, position), key) for key in range(0, first_key, tiles.STRETCH)
        ]
        assert row not in seen
        seen[row] = position, np.concatenate([*(own[2] for own in handed), slots])

    assert not parts
    owners = np.repeat(np.arange(len(segments.lengths)), segments.lengths)
    assert sorted(seen) == list(range(len(owners)))
    for row, position in enumerate(segments.positions()):
        assert seen[row][0] == position
        assert np.array_equal(seen[row][1], segments.slots(owners[row], np.arange(position + 1)))


def test_a_groups_prompt_is_walked_once_even_behind_a_system_prompt_and_out_of_order():
    own = iter(range(100, 10_000))
    prompts = [[*range(8), *(next(own) for _ in range(24))] for _ in range(16)]
    tables = [[*prompts[n % 16], next(own)] for n in range(128)]
    wide, lone = tiles.cut(batch_of(tables, [520] * 128, [1] * 128), 32)
    assert wide[:, :2].tolist() == [[0, 512]] * 16
    assert lone[:, :2].tolist() == [[512, 521]] * 128


def test_only_a_sequence_that_would_keep_the_others_waiting_is_divided():
    lengths = [2000] * 200 + [30_000]
    tables = [np.arange(-(-length // PAGE)) + 2000 * n for n, length in enumerate(lengths)]
    wide, lone = tiles.cut(batch_of(tables, np.subtract(lengths, 1), [1] * 201), 32)
    assert len(wide) == 30_000 // tiles.STRETCH
    assert (lone[:, 1] - lone[:, 0]).max() == 2000
