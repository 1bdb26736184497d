"""The attention kernels, after FlashAttention-2 (Dao, 2023).

Keys are walked in blocks counted from position 0, and a block that a query cannot see leaves its running
sums exactly as they were. The page size and window are run-time values, so that decoding, prefill and
training all launch one compiled kernel.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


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
def _open_tile(
    tiles, window, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr
):  # fmt: skip
    """This program's rows, heads and positions, and the range of keys that they may see.

    Programs start roughly in order, so all heads of the first and longest tile come before any other.
    """
    tile = tiles + 4 * (tl.program_id(0) // KEY_HEADS)
    first_row, tokens, first_position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    token = tl.arange(0, ROWS) // GROUP
    head = tl.program_id(0) % KEY_HEADS * GROUP + tl.arange(0, ROWS) % GROUP
    first_key = tl.maximum(first_position - window + 1, 0) // KEYS * KEYS
    row, position = (first_row + token).to(tl.int64), first_position + tl.minimum(token, tokens - 1)
    return row, head, position, token < tokens, tl.load(tile + 3), first_key, first_position + tokens


@triton.jit
def _load_pages(pages, page_bits, start, key_end, KEYS: tl.constexpr):
    """Called one block ahead: Triton prefetches keys well only when it already has their addresses."""
    return tl.load(pages + (tl.minimum(start + tl.arange(0, KEYS), key_end - 1) >> page_bits))


@triton.jit
def _load_keys_values(
    keys_values, page, page_bits, slot_stride, key, key_end,
    KEY_HEADS: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    live = key < key_end
    slot = (page << page_bits) + (key & ((1 << page_bits) - 1))
    offsets = slot.to(tl.int64) * slot_stride + tl.program_id(0) % KEY_HEADS * DIM
    k = _load_heads(keys_values, offsets, live, DIM, LANES)
    return k, _load_heads(keys_values + KEY_HEADS * DIM, offsets, live, DIM, LANES)


@triton.jit
def _scores(q, k, position, key, window, scale):
    """In base 2, and minus infinity where the key is not visible."""
    age = (position[:, None] - key[None, :]).to(tl.uint32)  # A key in the future wraps round to very old.
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * _LOG2_E)
    return tl.where(age < tl.cast(window, tl.uint32), scores, float("-inf"))


@triton.jit(do_not_specialize=["page_bits", "window"])
def attend(
    queries, keys_values, result, normalizers,
    tiles, table, page_bits, query_stride, slot_stride, window, scale,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row, head, position, live, table_start, first_key, key_end = _open_tile(
        tiles, window, KEY_HEADS, GROUP, ROWS, KEYS
    )
    q = _load_heads(queries, row * query_stride + head * DIM, live, DIM, LANES)
    top, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, LANES), tl.float32)
    next_page = _load_pages(table + table_start, page_bits, first_key, key_end, KEYS)
    for start in range(first_key, key_end, KEYS):
        key, page = start + tl.arange(0, KEYS), next_page
        next_page = _load_pages(table + table_start, page_bits, start + KEYS, key_end, KEYS)
        k, v = _load_keys_values(
            keys_values, page, page_bits, slot_stride, key, key_end, KEY_HEADS, DIM, LANES
        )
        scores = _scores(q, k, position, key, window, scale)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mass = mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        top = new_top
    at = row * (KEY_HEADS * GROUP) + head
    _store_heads(result, at * DIM, total / mass[:, None], live, DIM)
    tl.store(normalizers + at, top + tl.log2(mass), live)


@triton.jit(do_not_specialize=["page_bits", "window"])
def query_gradient(
    queries, keys_values, result, normalizers, result_grad, baselines, query_grad,
    tiles, table, page_bits, query_stride, slot_stride, window, scale,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Also stores each row's `result . result_grad`, the baseline that `key_value_gradient` subtracts."""
    row, head, position, live, table_start, first_key, key_end = _open_tile(
        tiles, window, KEY_HEADS, GROUP, ROWS, KEYS
    )
    at = row * (KEY_HEADS * GROUP) + head
    q = _load_heads(queries, row * query_stride + head * DIM, live, DIM, LANES)
    dy = _load_heads(result_grad, at * DIM, live, DIM, LANES)
    baseline = tl.sum(_load_heads(result, at * DIM, live, DIM, LANES).to(tl.float32) * dy.to(tl.float32), 1)
    tl.store(baselines + at, baseline, live)
    normalizer = tl.load(normalizers + at, live, 0.0)
    dq = tl.zeros((ROWS, LANES), tl.float32)
    next_page = _load_pages(table + table_start, page_bits, first_key, key_end, KEYS)
    for start in range(first_key, key_end, KEYS):
        key, page = start + tl.arange(0, KEYS), next_page
        next_page = _load_pages(table + table_start, page_bits, start + KEYS, key_end, KEYS)
        k, v = _load_keys_values(
            keys_values, page, page_bits, slot_stride, key, key_end, KEY_HEADS, DIM, LANES
        )
        weights = tl.exp2(_scores(q, k, position, key, window, scale) - normalizer[:, None])
        dscores = weights * (tl.dot(dy, tl.trans(v), input_precision="ieee") - baseline[:, None])
        dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision="ieee")
    _store_heads(query_grad, at * DIM, dq * scale, live, DIM)


@triton.jit(do_not_specialize=["rows", "window"])
def key_value_gradient(
    queries, keys_values, normalizers, result_grad, baselines, key_value_grad,
    positions, subtree_ends, rows, query_stride, slot_stride, window, scale,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """In a tree packed depth first, the queries that see a key are the rows from it to its subtree's end.

    So a program owns its keys' gradients outright, and no atomics are needed.
    """
    TOKENS: tl.constexpr = ROWS // GROUP
    first_row = tl.program_id(0) * KEYS
    key = first_row + tl.arange(0, KEYS)
    key_live = key < rows
    offsets = key.to(tl.int64) * slot_stride + tl.program_id(1) * DIM
    k = _load_heads(keys_values, offsets, key_live, DIM, LANES)
    v = _load_heads(keys_values + KEY_HEADS * DIM, offsets, key_live, DIM, LANES)
    window_end = tl.load(positions + key, key_live, 0) + window
    subtree_end = tl.load(subtree_ends + key, key_live, 0)
    row_end = tl.max(subtree_end)

    token = tl.arange(0, ROWS) // GROUP
    head = tl.program_id(1) * GROUP + tl.arange(0, ROWS) % GROUP
    dk, dv = tl.zeros((KEYS, LANES), tl.float32), tl.zeros((KEYS, LANES), tl.float32)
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

    offsets = (key.to(tl.int64) * (2 * KEY_HEADS) + tl.program_id(1)) * DIM
    _store_heads(key_value_grad, offsets, dk * scale, key_live, DIM)
    _store_heads(key_value_grad + KEY_HEADS * DIM, offsets, dv, key_live, DIM)
