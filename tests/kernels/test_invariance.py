"""The first rung of exactness: an operation gives a row the same bits in any batch."""

import numpy as np
import pytest
import torch

from milepost.kernels import Heads, Segments, select_kernels
from milepost.kernels.products import agreeing_tiles
from tests.support.models import CPU, MIXTURES, load_decoder, save_model

ROWS = 700
OPERATIONS = {
    "product": lambda k, x, w: k.product(x, w),
    "fp32_product": lambda k, x, w: k.fp32_product(x, w[:37]),
    "add_norm": lambda k, x, w: k.add_norm(x, x * 0.5, w[0], 1e-6)[0],
    "rotate": lambda k, x, w: torch.cat(
        k.rotate(x.unflatten(1, (-1, 32)), x[:, :32].float(), 7, w[0, :64], 1e-6, None), 1
    ),
    "swiglu": lambda k, x, w: k.swiglu(x[:, :74]),
    "normalize": lambda k, x, w: k.normalize(x.repeat(1, 12), x[:, 0].float().abs())[0],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_row_does_not_depend_on_its_batch(name, device, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(ROWS, 3104).to(device, dtype), torch.randn(1024, 3104).to(device, dtype)
    kernels = select_kernels(device)
    whole = OPERATIONS[name](kernels, x, weight)
    for count in (1, 2, 7, 16, 17, 33, 64, 100, 257):
        assert torch.equal(OPERATIONS[name](kernels, x[5 : 5 + count].clone(), weight), whole[5 : 5 + count])


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "dim", "window"), [(2, 128, None), (7, 64, 1500)])
def test_attention_gives_a_token_the_same_bits_whichever_tiles_walk_its_keys(group, dim, window):
    from milepost.kernels.gpu import attention

    torch.manual_seed(0)
    device, length, heads = torch.device("cuda", 0), 5000, Heads(8, group, dim, torch.bfloat16)
    queries, keys_values = (torch.randn(length, 8 * n, dim).to(device, heads.dtype) for n in (group, 2))
    every, zero, plan = (
        np.arange(length, dtype=np.int32),
        np.int32([0]),
        select_kernels(device).plan_attention,
    )
    tree = Segments(zero + length, zero, zero, every, 1, zero + length)
    trained = plan(tree, heads, device)(queries, keys_values, window)
    # The fast layouts are the ones under test, and not what stands in for them where they disagree.
    assert attention._agrees(attention._TALL, None, heads, device)
    assert attention._agrees(attention._USUAL, attention._SHORT, heads, device)

    rng = np.random.default_rng(0)
    for count in [1, 2, 8, 33, 100, 3000] * 20:
        positions = rng.integers(0, length, count, dtype=np.int32)
        decoding = Segments(np.ones_like(positions), positions, 0 * positions, every[: -(-length // 16)], 16)
        assert torch.equal(
            plan(decoding, heads, device)(queries[positions], keys_values, window), trained[positions]
        )


@pytest.mark.parametrize("family", MIXTURES)
def test_a_rows_experts_and_their_sum_do_not_depend_on_its_batch(tmp_path, family, device, dtype):
    sizes = {"hidden_size": 520, "intermediate_size": 200, "moe_intermediate_size": 200}
    mixture = load_decoder(save_model(tmp_path, family, **sizes), device, dtype).layers[-1].mlp
    with torch.no_grad():
        mixture.router[1] = mixture.router[0]  # A tie in every row.
        x = torch.randn(ROWS, 520).to(device, dtype)
        whole = mixture(x, lambda preferred: preferred)
        for count in (1, 2, 7, 16, 17, 33, 64, 100, 257):
            part = mixture(x[5 : 5 + count].clone(), lambda preferred: preferred)
            assert torch.equal(part, whole[5 : 5 + count])


@pytest.mark.skipif(
    not torch.backends.mkldnn.is_available() or not torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    reason="oneDNN has no bf16 on this processor",
)
def test_the_librarys_own_bf16_product_is_invariant_too(monkeypatch):
    """Processors with bf16 instructions take this path. Others emulate it, in orders that vary more."""
    monkeypatch.setattr("milepost.kernels.products.has_bf16", lambda device_type: True)
    test_a_row_does_not_depend_on_its_batch("product", CPU, torch.bfloat16)


def test_the_probe_sees_a_changed_order_of_summation_even_in_bf16():
    def multiply(tile, row, weight):
        terms = row.float() * weight.float()
        halves = terms[:, :100].sum(1) + terms[:, 100:].sum(1)
        rows = {"split": [halves, halves], "uneven": [terms.sum(1), halves]}.get(tile, [terms.sum(1)] * 2)
        return torch.stack(rows).bfloat16()

    tiles = agreeing_tiles(["split", "small", "uneven", "large"], multiply, (8, 256), torch.bfloat16, CPU)
    assert tiles == ["small", "large"]
