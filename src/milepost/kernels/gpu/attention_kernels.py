"""The attention kernels, after FlashAttention-2 (Dao, 2023), over the tiles of `attention_tiles`.

Keys are walked in blocks counted from position 0, and a block that a query cannot see leaves its running
sums exactly as they were. Each stretch of keys has sums of its own, which are merged in their order. So it
makes no difference to a token's bits which tiles walk its keys, or whom it shares them with.
"""

import triton
import triton.language as tl

from milepost.kernels.gpu import attention_tiles
from milepost.kernels.gpu.launching import await_turn

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)
_KEYS = tl.constexpr(attention_tiles.KEYS)
_STRETCH = tl.constexpr(attention_tiles.STRETCH)
_HEADER = tl.constexpr(attention_tiles.HEADER)
_SUM_OF_ONES = tl.constexpr(attention_tiles.KEYS * 0x3F800000 % 2**32)
_LAST_BIT = tl.constexpr(2.0**-23)


@triton.jit
def _load_heads(tensor, offsets, live, DIM: tl.constexpr, LANES: tl.constexpr):
    lane = tl.arange(0, LANES)[None, :]
    return tl.load(tensor + offsets[:, None] + lane, live[:, None] & (lane < DIM), 0.0)


@triton.jit
def _store_heads(tensor, offsets, heads, live, DIM: tl.constexpr):
    lane = tl.arange(0, heads.shape[1])[None, :]
    tl.store(
        tensor + offsets[:, None] + lane, heads.to(tensor.dtype.element_ty), live[:, None] & (lane < DIM)
    )


@triton.jit
def _open_tile(tile, key_head, window, GROUP: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr):
    """Each row's place in the batch, head and position; the keys to walk; and those that all rows see."""
    token = tl.arange(0, ROWS) // GROUP
    row = tl.load(tile + _HEADER + token, token < TOKENS, 0).to(tl.int64)
    position = tl.load(tile + _HEADER + TOKENS + token, token < TOKENS, -1)
    if TOKENS == 1:
        highest = tl.load(tile + _HEADER + 1)
        lowest = highest
    else:
        highest = tl.max(position)
        lowest = tl.min(tl.where(position < 0, highest, position))
    first_key = tl.maximum(tl.maximum(lowest - window + 1, 0) // _KEYS * _KEYS, tl.load(tile))
    head = key_head * GROUP + tl.arange(0, ROWS) % GROUP
    return row, head, position, (first_key, tl.load(tile + 1)), (highest - window + 1, lowest + 1)


@triton.jit
def _load_pages(pages, page_bits, start, key_end):
    """Called one block ahead: Triton prefetches keys well only when it already has their addresses."""
    key = start + tl.arange(0, _KEYS)
    return tl.load(pages + (key >> page_bits), key < key_end, 0)


@triton.jit
def _load_keys_values(
    head_keys, page, page_bits, slot_stride, start, key_end,
    KEY_HEADS: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    key = start + tl.arange(0, _KEYS)
    offsets = ((page << page_bits) + (key & ((1 << page_bits) - 1))).to(tl.int64) * slot_stride
    k = _load_heads(head_keys, offsets, key < key_end, DIM, LANES)
    return k, _load_heads(head_keys + KEY_HEADS * DIM, offsets, key < key_end, DIM, LANES)


@triton.jit
def _scores(q, k, position, start, seen_by_all, window):
    """Unscaled, and minus infinity where the key is not visible."""
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if (start < seen_by_all[0]) | (start + _KEYS > seen_by_all[1]):
        # A key in the future wraps round to very old.
        age = (position[:, None] - (start + tl.arange(0, _KEYS))[None, :]).to(tl.uint32)
        scores = tl.where(age < tl.cast(window, tl.uint32), scores, float("-inf"))
    return scores


@triton.jit
def _no_sums(ROWS: tl.constexpr, LANES: tl.constexpr):
    """Each row's top score, and below that the sum of its weights and of its weighted values."""
    return (
        tl.full((ROWS,), _LOWEST, tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS, LANES), tl.float32),
    )


@triton.jit
def _masses(weights):
    """Summed as integers, so that it does not matter how a row is spread over threads.

    Adding 1 leaves a weight in the float's last 23 bits. The sum wraps round, and loses the ones again.
    """
    bits = tl.sum((weights + 1.0).to(tl.uint32, bitcast=True), 1)
    return (bits - _SUM_OF_ONES).to(tl.float32) * _LAST_BIT


@triton.jit
def _add_block(sums, scores, v, scale):
    top, mass, total = sums
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, fade = tl.exp2(tl.fma(scores, scale, -new_top[:, None])), tl.exp2(top - new_top)
    total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
    return new_top, tl.fma(mass, fade, _masses(weights)), total


@triton.jit
def _merge(earlier, later):
    """Merging with no sums changes no bit."""
    top = tl.maximum(earlier[0], later[0])
    fade, share = tl.exp2(earlier[0] - top), tl.exp2(later[0] - top)
    total = tl.fma(earlier[2], fade[:, None], later[2] * share[:, None])
    return top, tl.fma(earlier[1], fade, later[1] * share), total


@triton.jit
def _load_part(parts, at, live, DIM: tl.constexpr, LANES: tl.constexpr):
    tops, masses, totals = parts
    total = _load_heads(totals, at * DIM, live, DIM, LANES)
    return tl.load(tops + at, live, 0.0), tl.load(masses + at, live, 0.0), total


@triton.jit
def _store_part(parts, at, sums, live, DIM: tl.constexpr):
    tl.store(parts[0] + at, sums[0], live)
    tl.store(parts[1] + at, sums[1], live)
    _store_heads(parts[2], at * DIM, sums[2], live, DIM)


@triton.jit
def _attend_tile(
    queries, keys_values, result, normalizers, parts, plan, first_tile, work,
    page_bits, query_stride, slot_stride, window, scale,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, LONE: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    TOKENS: tl.constexpr = 1 if LONE else ROWS // GROUP
    tile, key_head = plan + first_tile + work // KEY_HEADS * (_HEADER + 3 * TOKENS), work % KEY_HEADS
    row, head, position, keys, seen_by_all = _open_tile(tile, key_head, window, GROUP, ROWS, TOKENS)
    first_key, key_end = keys
    live, pages, head_keys = position >= 0, plan + tl.load(tile + 2), keys_values + key_head * DIM
    next_page = _load_pages(pages, page_bits, first_key, key_end)
    q = _load_heads(queries, row * query_stride + head * DIM, live, DIM, LANES)
    part = tl.load(tile + _HEADER + 2 * TOKENS + tl.arange(0, ROWS) // GROUP, live, 0) * HEADS + head

    done, sums = _no_sums(ROWS, LANES), _no_sums(ROWS, LANES)
    if LONE:
        for number in range(tl.cdiv(tl.load(tile), _STRETCH)):
            done, sums = _merge(done, sums), _load_part(parts, part + number * HEADS, live, DIM, LANES)
    for start in range(first_key, key_end, _KEYS):
        page, next_page = next_page, _load_pages(pages, page_bits, start + _KEYS, key_end)
        k, v = _load_keys_values(
            head_keys, page, page_bits, slot_stride, start, key_end, KEY_HEADS, DIM, LANES
        )
        if tl.cast(start, tl.int32) % _STRETCH == 0:
            done, sums = _merge(done, sums), _no_sums(ROWS, LANES)
        sums = _add_block(sums, _scores(q, k, position, start, seen_by_all, window), v, scale * _LOG2_E)
    sums = _merge(done, sums)

    if not LONE and key_end < seen_by_all[1]:  # A part ends before its tokens' own keys.
        _store_part(parts, part, sums, live, DIM)
    else:
        at, mass = row * HEADS + head, tl.where(live, sums[1], 1.0)
        _store_heads(result, at * DIM, sums[2] * (1 / mass)[:, None], live, DIM)
        tl.store(normalizers + at, sums[0] + tl.log2(mass), live)


@triton.jit(do_not_specialize=["first_tile", "page_bits", "window"])
def attend(
    queries, keys_values, result, normalizers, tops, masses, totals, plan, first_tile,
    page_bits, query_stride, slot_stride, window, scale,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, LONE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """`plan` starts with the count of wide tiles, so that a CUDA graph's grid serves any number of them."""
    await_turn(EARLY)
    if LONE:
        _attend_tile(
            queries, keys_values, result, normalizers, (tops, masses, totals), plan, first_tile,
            tl.program_id(0), page_bits, query_stride, slot_stride, window, scale,
            KEY_HEADS, GROUP, DIM, LANES, ROWS, LONE,
        )  # fmt: skip
    else:
        for work in range(tl.program_id(0), tl.load(plan) * KEY_HEADS, tl.num_programs(0)):
            _attend_tile(
                queries, keys_values, result, normalizers, (tops, masses, totals), plan, first_tile,
                work, page_bits, query_stride, slot_stride, window, scale,
                KEY_HEADS, GROUP, DIM, LANES, ROWS, LONE,
            )  # fmt: skip


@triton.jit(do_not_specialize=["first_tile", "page_bits", "window"])
def query_gradient(
    queries, keys_values, result, normalizers, result_grad, baselines, query_grad,
    plan, first_tile, page_bits, query_stride, slot_stride, window, scale,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Also stores each row's `result . result_grad`, the baseline that `key_value_gradient` subtracts."""
    TOKENS: tl.constexpr = ROWS // GROUP
    tile = plan + first_tile + tl.program_id(0) // KEY_HEADS * (_HEADER + 3 * TOKENS)
    key_head = tl.program_id(0) % KEY_HEADS
    row, head, position, keys, seen_by_all = _open_tile(tile, key_head, window, GROUP, ROWS, TOKENS)
    first_key, key_end = keys
    live, pages, head_keys = position >= 0, plan + tl.load(tile + 2), keys_values + key_head * DIM
    at = row * (KEY_HEADS * GROUP) + head
    q = _load_heads(queries, row * query_stride + head * DIM, live, DIM, LANES)
    dy = _load_heads(result_grad, at * DIM, live, DIM, LANES)
    baseline = tl.sum(_load_heads(result, at * DIM, live, DIM, LANES).to(tl.float32) * dy.to(tl.float32), 1)
    tl.store(baselines + at, baseline, live)
    normalizer = tl.load(normalizers + at, live, 0.0)
    dq = tl.zeros((ROWS, LANES), tl.float32)
    next_page = _load_pages(pages, page_bits, first_key, key_end)
    for start in range(first_key, key_end, _KEYS):
        page, next_page = next_page, _load_pages(pages, page_bits, start + _KEYS, key_end)
        k, v = _load_keys_values(
            head_keys, page, page_bits, slot_stride, start, key_end, KEY_HEADS, DIM, LANES
        )
        dweights = tl.dot(dy, tl.trans(v), input_precision="ieee")
        scores = _scores(q, k, position, start, seen_by_all, window)
        dscores = tl.exp2(scores * (scale * _LOG2_E) - normalizer[:, None]) * (dweights - baseline[:, None])
        dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision="ieee")
    _store_heads(query_grad, at * DIM, dq * scale, live, DIM)


@triton.jit(do_not_specialize=["rows", "window"])
def key_value_gradient(
    queries, keys_values, normalizers, result_grad, baselines, key_value_grad,
    key_blocks, positions, subtree_ends, rows, query_stride, slot_stride, window, scale,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """In a tree packed depth first, the queries that see a key are the rows from it to its subtree's end.

    So a program owns its keys' gradients outright, and no atomics are needed.
    """
    TOKENS: tl.constexpr = ROWS // GROUP
    first_row, key_head = tl.load(key_blocks + tl.program_id(0) // KEY_HEADS), tl.program_id(0) % KEY_HEADS
    key = first_row + tl.arange(0, _KEYS)
    key_live = key < rows
    offsets = key.to(tl.int64) * slot_stride + key_head * DIM
    k = _load_heads(keys_values, offsets, key_live, DIM, LANES)
    v = _load_heads(keys_values + KEY_HEADS * DIM, offsets, key_live, DIM, LANES)
    window_end = tl.load(positions + key, key_live, 0) + window
    subtree_end = tl.load(subtree_ends + key, key_live, 0)
    row_end = tl.max(subtree_end)

    token = tl.arange(0, ROWS) // GROUP
    head = key_head * GROUP + tl.arange(0, ROWS) % GROUP
    dk, dv = tl.zeros((_KEYS, LANES), tl.float32), tl.zeros((_KEYS, LANES), tl.float32)
    for start in range(first_row, row_end, TOKENS):
        row = start + token
        live = (token < TOKENS) & (row < row_end)
        at = row.to(tl.int64) * (KEY_HEADS * GROUP) + head
        q = _load_heads(queries, row.to(tl.int64) * query_stride + head * DIM, live, DIM, LANES)
        dy = _load_heads(result_grad, at * DIM, live, DIM, LANES)
        normalizer, baseline = tl.load(normalizers + at, live, 0.0), tl.load(baselines + at, live, 0.0)
        visible = (key[:, None] <= row[None, :]) & (row[None, :] < subtree_end[:, None])
        visible &= tl.load(positions + row, live, 0)[None, :] < window_end[:, None]

        scores = tl.dot(k, tl.trans(q), input_precision="ieee") * (scale * _LOG2_E)
        weights = tl.where(visible, tl.exp2(scores - normalizer[None, :]), 0.0)
        dv = tl.dot(weights.to(dy.dtype), dy, dv, input_precision="ieee")
        dscores = weights * (tl.dot(v, tl.trans(dy), input_precision="ieee") - baseline[None, :])
        dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision="ieee")

    offsets = (key.to(tl.int64) * (2 * KEY_HEADS) + key_head) * DIM
    _store_heads(key_value_grad, offsets, dk * scale, key_live, DIM)
    _store_heads(key_value_grad + KEY_HEADS * DIM, offsets, dv, key_live, DIM)
