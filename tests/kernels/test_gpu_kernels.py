"""Each Triton kernel against its plain counterpart: on a GPU, or else in Triton's interpreter."""

import numpy as np
import pytest
import torch

from milepost.accelerators import gpu_of
from milepost.kernels import Cache, Heads, Segments, starts_of
from milepost.kernels.experts import Dispatch, collect, spread
from milepost.kernels.plain import KERNELS as PLAIN
from milepost.trainers.packing import pack
from tests.support.models import CPU, random_traces, relative_error

gpu = pytest.importorskip("milepost.kernels.gpu", reason="needs Triton")
TRITON = gpu.KERNELS
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


# The interpreter's bf16 products are wrong.
@pytest.fixture(
    params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=["fp32", "bf16"]
)
def dtype(request):
    torch.manual_seed(0)
    return request.param


def assert_same_function(function, dtype, *shapes):
    """`function(kernels, *tensors)` returns a tuple. Values and gradients must agree."""
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    results = []
    for kernels, device, kind in [(TRITON, DEVICE, dtype), (PLAIN, CPU, torch.float32)]:
        leaves = [x.to(device, kind, copy=True).requires_grad_() for x in inputs]
        outputs = function(kernels, *leaves)
        generator = torch.Generator().manual_seed(1)
        grads = [torch.randn(y.shape, generator=generator).to(dtype).to(y) for y in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, grads)])
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 40, 128), (700, 296, 72)])
def test_every_product_tile(dtype, rows, columns, depth):
    x, weight = torch.randn(rows, depth).to(DEVICE, dtype), torch.randn(columns, depth).to(DEVICE, dtype)
    has_bulk = DEVICE.type == "cpu" or (dtype == torch.bfloat16 and gpu_of(DEVICE).has_hopper_instructions)
    for tile in gpu.product.TILES[dtype] + gpu.product.BULK_TILES * has_bulk:
        assert (
            relative_error(gpu.product.multiply(tile, x, weight), x.double() @ weight.double().T)
            < TOLERANCE[dtype]
        )


def test_add_norm(dtype):
    assert_same_function(lambda k, a, b, w: k.add_norm(a, b, w, 1e-2), dtype, (37, 72), (37, 72), (72,))


@pytest.mark.parametrize("shape", [(3, 37, 2, 24), (3, 4100)])
def test_head_norm(dtype, shape):
    assert_same_function(lambda k, x, w: [k.head_norm(x, w, 1e-2)], dtype, shape, shape[-1:])


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("query_heads", "key_heads", "dim", "turned"), [(4, 2, 32, 32), (14, 2, 24, 24), (4, 2, 24, 8)]
)
def test_rotate(dtype, normed, query_heads, key_heads, dim, turned):
    rotations = torch.randn(19, turned)

    def rotate(kernels, qkv, norm=None):
        return kernels.rotate(qkv, rotations.to(qkv.device), query_heads, norm, 1e-2, None)

    assert_same_function(rotate, dtype, (19, query_heads + 2 * key_heads, dim), *[(2 * dim,)] * normed)


def test_rotating_into_a_cache_gives_the_same_bits_and_touches_no_other_slot(dtype):
    qkv, rotations = torch.randn(19, 8, 32).to(DEVICE, dtype), torch.randn(19, 32).to(DEVICE)
    inputs = qkv, rotations, 4, qkv[0, :2].flatten(), 1e-2
    cache = Cache(torch.randn(50, 4, 32).to(DEVICE, dtype), torch.randperm(50)[:19].to(DEVICE))
    queries, keys_values = TRITON.rotate(*inputs, None)
    expected = cache.keys_values.index_copy(0, cache.slots, keys_values)
    assert all(map(torch.equal, TRITON.rotate(*inputs, cache), (queries, expected)))


def test_swiglu(dtype):
    assert_same_function(lambda kernels, x: (kernels.swiglu(x),), dtype, (5, 2 * 1100))


@pytest.mark.parametrize("counts", [[0, 150, 1, 0, 64, 7], [1, 0, 0], [0, 0]], ids=str)
def test_grouped_products_and_their_gradients(dtype, counts):
    rows, sizes = sum(counts), torch.tensor(counts)
    x, grad, weights = torch.randn(rows, 72), torch.randn(rows, 136), torch.randn(len(counts), 136, 72)
    x, grad, weights = (tensor.to(dtype) for tensor in (x, grad, weights))
    leaves = [tensor.double().requires_grad_() for tensor in (x, weights)]
    expected = torch.einsum("ri,roi->ro", leaves[0], leaves[1].repeat_interleave(sizes, dim=0))
    expected_grads = torch.autograd.grad(expected, leaves, grad.double())

    def assert_close(actual, expected):
        bound = 30 * TOLERANCE[dtype]
        torch.testing.assert_close(actual.cpu().double(), expected, atol=bound, rtol=TOLERANCE[dtype])

    assert_close(PLAIN.grouped_product(x, weights, sizes), expected)
    for tile in gpu.product.TILES[dtype]:
        assert_close(gpu.grouped.multiply(tile, *(t.to(DEVICE) for t in (x, weights, sizes))), expected)
    for kernels, device in [(TRITON, DEVICE), (PLAIN, CPU)]:
        g, inputs, w, runs = (tensor.to(device) for tensor in (grad, x, weights, sizes))
        grads = kernels.grouped_input_gradient(g, w, runs), kernels.grouped_weight_gradients(g, inputs, runs)
        for pair in zip(grads, expected_grads, strict=True):
            assert_close(*pair)


def test_spreading_rows_and_collecting_them(dtype):
    chosen = torch.rand(9, 5).argsort()[:, :3]

    def there_and_back(kernels, x, gains, shares):
        dispatch = Dispatch.of(chosen.to(x.device), 5)
        return (collect(spread(x, dispatch, kernels) * gains, shares.float(), dispatch, kernels),)

    assert_same_function(there_and_back, dtype, (9, 1100), (27, 1), (9, 3))


@pytest.mark.parametrize(("group", "dim", "window"), [(2, 32, None), (3, 24, 50), (1, 32, 7)])
def test_attention_over_a_tree(dtype, group, dim, window):
    (batch,) = pack(random_traces(np.random.default_rng(group), roots=2, longest=70), 10**6)

    def attend(kernels, qkv):
        attention = kernels.plan_attention(batch.segments, Heads(2, group, dim, qkv.dtype), qkv.device)
        return (attention(*qkv.split([2 * group, 4], dim=1), window),)

    assert_same_function(attend, dtype, (len(batch.tokens), 2 * group + 4, dim))


def paged(sequences):
    """Each is its pages, its first new position and its count of new tokens."""
    pages, first_positions, lengths = zip(*sequences, strict=True)
    starts = starts_of(np.int32(list(map(len, pages))))
    return Segments(np.int32(lengths), np.int32(first_positions), starts, np.int32(np.concatenate(pages)), 16)


@pytest.mark.parametrize(("group", "window", "agrees"), [(2, None, True), (3, 200, True), (2, 90, False)])
def test_attention_over_shared_pages_and_long_sequences(dtype, group, window, agrees, monkeypatch):
    if not agrees:
        monkeypatch.setattr(gpu.attention, "_agrees", lambda *_: False)
    monkeypatch.setattr(gpu.attention_tiles, "_SHARING_TOKENS", 0)
    monkeypatch.setattr(gpu.attention_tiles, "_FILLING_TOKENS", 3)
    pages = np.random.default_rng(0).permutation(200)
    sharing = [([*pages[:69], *pages[start : start + 6]], at, 1) for start, at in [(140, 1105), (150, 1190)]]
    segments = paged([*sharing, (pages[:135], 2100, 1), (pages[130:], 1000, 40), (pages[199:], 0, 1)])
    queries, cache = torch.randn(44, group, 32).to(dtype), torch.randn(3200, 2, 32).to(dtype)
    heads = Heads(1, group, 32, dtype)
    expected = PLAIN.plan_attention(segments, heads, CPU)(queries.float(), cache.float(), window)

    attention = TRITON.plan_attention(paged([(pages[:10], 0, 1)] * 44), heads, DEVICE)
    attention.replan(segments)
    for plan in [attention, *[TRITON.plan_attention(segments, heads, DEVICE)] * (DEVICE.type == "cuda")]:
        assert relative_error(plan(queries.to(DEVICE), cache.to(DEVICE), window), expected) < TOLERANCE[dtype]


def test_vocabulary_operations(dtype):
    rows, size = 24, 9001
    logits = (3 * torch.randn(rows, size)).to(dtype)
    logits[::2, :5000] = logits[1::4, 17:] = -torch.inf
    scales, uniforms = torch.rand(rows) + 0.5, torch.rand(rows, dtype=torch.float64)
    uniforms[:2], uniforms[2:4] = 0, 1 - 2**-53

    def call(name, *arguments):
        actual = getattr(TRITON, name)(*(x.to(DEVICE, copy=True) for x in arguments))
        return actual, getattr(PLAIN, name)(*(x.clone() for x in arguments))

    actual, (normalizers, entropies) = call("normalize", logits, scales)
    torch.testing.assert_close(actual, (normalizers, entropies), check_device=False, atol=2e-5, rtol=0)

    actual, tokens = call("draw", logits, scales, normalizers, uniforms)
    assert actual[4:].tolist() == tokens[4:].tolist()
    for ids in (actual.cpu(), tokens):
        assert logits[range(rows), ids].isfinite().all()

    grads = torch.randn(2, rows)
    assert (
        relative_error(*call("logit_gradient", logits, scales, normalizers, entropies, tokens, *grads))
        < TOLERANCE[dtype]
    )


def test_keyed_sums_wrap_as_integers_do():
    from milepost.kernels.gpu.keyed_sums import keyed_sums

    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(-(2**63), 2**63 - 1, [10_000], generator=generator).to(DEVICE)
    words = torch.randint(-(2**31), 2**31, [20_000], generator=generator).int().to(DEVICE)
    blocks = [words[:10_000], words[3:4], words[10_001:15_000]]
    sums = keyed_sums([(block.data_ptr(), len(block)) for block in blocks], keys)
    assert sums.tolist() == [(block * keys[: len(block)]).sum().item() for block in blocks]
