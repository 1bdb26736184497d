"""Divides a batch's attention into tiles, each the work of one program for every key head. No tensors.

A *run tile* holds consecutive tokens of one segment. A segment of one token gets a *lone tile*, and the start
of its keys may go to *part tiles*, which run first and hand their sums over. A part serves all the tokens
that share its pages, and the parts of one long sequence run side by side.

A tile is its first key, key end and table start, and then each token's row, position and part number.
"""

from typing import NamedTuple

import numpy as np

from milepost.kernels.protocol import Segments, enumerate_runs, starts_of
from milepost.trace import Ints

KEYS = 64
"""In a block, which is one step of a walk."""
STRETCH = 1024
"""Keys whose sums start from nothing, whichever tile walks them. So a part is at most one stretch."""
_FIRST_KEY, _KEY_END, TABLE_START, HEADER = range(4)
MOST_PARTS = 4096
"""Over all tokens. Each takes room for its sums."""
NOBODY = -1
_FILLING_TOKENS = 64
"""So many lone tokens of equal length keep a GPU busy without being divided."""
_SHARING_TOKENS = 32
"""Fewer all walk at once, so a part that they share would only make them wait for it."""


class Tiles(NamedTuple):
    wide: Ints
    """Runs and parts."""
    lone: Ints


class _Tokens(NamedTuple):
    rows: Ints
    positions: Ints
    table_starts: Ints


def tile_size(tokens: int) -> int:
    return HEADER + 3 * tokens


def cut(segments: Segments, tokens: int, only_runs: bool = False) -> Tiles:
    """A wide tile has room for so many `tokens`."""
    is_lone = (segments.lengths == 1) & (not only_runs)
    columns = (segments.first_rows(), segments.first_positions, segments.table_starts)
    wide, lone = _divide(_Tokens(*(column[is_lone] for column in columns)), segments, tokens)
    if not is_lone.all():
        wide = np.concatenate([_runs(segments, np.flatnonzero(~is_lone), tokens), wide])
    return Tiles(_longest_first(wide), _longest_first(lone))


def carry_on(tiles: Tiles, before: Segments, now: Segments) -> Tiles | None:
    """The tiles of `before`, if they still serve because its lone tokens have only moved on.

    Most passes are like that, and it takes a fraction of a new cut. Once in a block it asks for one anyway.
    """
    positions, count = now.first_positions, len(now.lengths)
    if not count == len(before.lengths) == len(tiles.lone) == now.lengths.sum() or positions[0] % KEYS == 0:
        return None
    old_pages, pages = (np.diff(each.table_starts, append=len(each.table)) for each in (before, now))
    grown = np.flatnonzero(pages != old_pages)
    if (positions < before.first_positions).any() or (pages[grown] != old_pages[grown] + 1).any():
        return None
    if not np.array_equal(np.delete(now.table, now.table_starts[grown] + old_pages[grown]), before.table):
        return None

    wide, lone = _moved(tiles.wide, now), _moved(tiles.lone, now)
    lone[:, _KEY_END] = positions[lone[:, HEADER]] + 1
    return Tiles(wide, lone)


def _moved(tiles: Ints, now: Segments) -> Ints:
    """With the positions and table starts that their rows, each a segment, have now."""
    tiles, tokens = tiles.copy(), (tiles.shape[1] - HEADER) // 3
    rows, positions = tiles[:, HEADER:][:, :tokens], tiles[:, HEADER + tokens :][:, :tokens]
    positions[:] = np.where(rows == NOBODY, NOBODY, now.first_positions[rows])
    tiles[:, TABLE_START] = now.table_starts[rows.max(1)]
    return tiles


def _longest_first(tiles: Ints) -> Ints:
    """One that started late would end long after all the rest."""
    return tiles[np.argsort(tiles[:, _FIRST_KEY] - tiles[:, _KEY_END], kind="stable")]


def _runs(segments: Segments, chosen: np.ndarray, tokens: int) -> Ints:
    owners, indices = enumerate_runs(-(-segments.lengths[chosen] // tokens))
    owners, offsets = chosen[owners, None], indices[:, None] * tokens + np.arange(tokens)
    is_live = offsets < segments.lengths[owners]
    rows = segments.first_rows()[owners] + offsets
    positions = np.where(is_live, segments.first_positions[owners] + offsets, NOBODY)
    header = np.zeros_like(owners), positions.max(1, keepdims=True) + 1, segments.table_starts[owners]
    return np.concatenate([*header, rows, positions, np.full_like(rows, NOBODY)], axis=1, dtype=np.int32)


def _divide(lone: _Tokens, segments: Segments, tokens: int) -> tuple[Ints, Ints]:
    """The part tiles, and the lone tiles that go on from them."""
    is_long = lone.positions.astype(np.int64) * _FILLING_TOKENS > lone.positions.sum()
    handed = lone.positions // STRETCH * STRETCH * is_long
    is_crowded = np.count_nonzero(lone.positions) > _SHARING_TOKENS
    if not is_crowded and not handed.any():
        return np.empty((0, tile_size(tokens)), np.int32), _lone_tiles(lone, handed, handed)
    leaders, seats, shared = _find_sharing(lone, segments, tokens)
    handed = np.maximum(handed, shared * is_crowded)
    while (counts := -(-handed // STRETCH)).sum() > MOST_PARTS:
        handed = np.minimum(handed, counts.max() // 2 * STRETCH)

    owners, stretches = enumerate_runs(counts)
    key_ends = np.minimum(handed[owners], (stretches + 1) * STRETCH)
    walkers = np.where(key_ends <= shared[owners], ~leaders[owners], owners)
    distinct, tile = np.unique(walkers * MOST_PARTS + stretches, return_inverse=True)
    parts = np.full((len(distinct), tile_size(tokens)), NOBODY, np.int32)
    parts[tile, :HEADER] = np.array([stretches * STRETCH, key_ends, lone.table_starts[owners]]).T
    numbers = np.arange(len(owners), dtype=np.int32)
    by_token = np.array([lone.rows[owners], lone.positions[owners], numbers])
    parts[tile, HEADER + tokens * np.arange(3)[:, None] + seats[owners]] = by_token
    return parts, _lone_tiles(lone, handed, starts_of(counts))


def _lone_tiles(lone: _Tokens, first_keys: Ints, first_parts: Ints) -> Ints:
    columns = first_keys, lone.positions + 1, lone.table_starts, lone.rows, lone.positions, first_parts
    return np.array(columns, np.int32).T


def _find_sharing(lone: _Tokens, segments: Segments, tokens: int) -> tuple[Ints, Ints, Ints]:
    """For each token: the first of its party, its seat there, and how many keys the whole party shares."""
    leaders = np.arange(len(lone.rows), dtype=np.int32)
    seats, shared = np.zeros_like(leaders), np.zeros_like(leaders)
    if len(able := np.flatnonzero(lone.positions >= KEYS)) < 2:
        return leaders, seats, shared
    pages = lone.positions[able] // KEYS * (KEYS // segments.page_tokens)
    order, common = _common_starts(segments.table, lone.table_starts[able], pages)
    able, common = able[order], common * segments.page_tokens // KEYS * KEYS

    with_last, with_next = np.append(0, common), np.append(common, 0)
    # Neighbours part where they share far less than either does on its other side: a mere system prompt.
    joins_last = np.append(False, 2 * common > np.maximum(with_last[:-1], with_next[1:]))
    index = np.arange(len(able))
    seats[able] = (index - np.maximum.accumulate(np.where(joins_last, 0, index))) % tokens
    follows = seats[able] > 0
    firsts, party = np.flatnonzero(~follows), np.cumsum(~follows) - 1
    # A party shares what its weakest pair does, and a party of one nothing.
    in_party = np.where(follows, with_last, with_next * np.append(follows[1:], False))
    leaders[able], shared[able] = able[firsts][party], np.minimum.reduceat(in_party, firsts)[party]
    return leaders, seats, shared


def _common_starts(table: Ints, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """An order in which like runs of the table are neighbours, and how far each pair of those agrees."""
    raw, size = table.tobytes(), table.itemsize
    ends = ((starts + lengths) * size).tolist()
    runs = [raw[start:end] for start, end in zip((starts * size).tolist(), ends, strict=True)]
    order = np.array(sorted(range(len(runs)), key=runs.__getitem__), np.int32)
    starts, lengths = starts[order], lengths[order]
    limits = np.minimum(lengths[:-1], lengths[1:])
    firsts, every = starts_of(limits), np.arange(limits.sum())
    ours, theirs = (table.take((own - firsts).repeat(limits) + every) for own in (starts[:-1], starts[1:]))
    differences = np.append(np.flatnonzero(ours != theirs), len(every))
    return order, np.minimum(differences[differences.searchsorted(firsts)] - firsts, limits)
