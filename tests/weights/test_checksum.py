import hashlib
import itertools

import numpy as np
import pytest
import torch

from milepost.weights import checksums
from milepost.weights.blocks import BLOCK_BYTES, byte_blocks


def checksum(tensor):
    return checksums([("tensor", tensor)])["tensor"]


def random_bytes(count, device="cpu"):
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, count, dtype=np.uint8)).to(device)


def flipped(data, *bits):
    data = data.clone()
    for bit in bits:
        data[bit // 8] ^= 1 << bit % 8
    return data


def test_the_values_that_checkpoints_hold_never_change(device):
    stream = bytearray(hashlib.shake_128(b"weights").digest(BLOCK_BYTES + 6))
    data = torch.frombuffer(stream, dtype=torch.uint8).to(device)
    weights = {"two blocks": data.view(torch.bfloat16), "odd": data[1:8], "empty": data[:0]}
    assert checksums(weights.items()) == {
        "two blocks": 95458235161215,
        "odd": 143011964353673,
        "empty": 192525000959775,
    }


def test_every_flipped_bit_and_pair_of_bits_shows(device):
    data = random_bytes(9, device)
    changes = [bits for count in (0, 1, 2) for bits in itertools.combinations(range(72), count)]
    found = checksums((str(bits), flipped(data, *bits)) for bits in changes)
    assert len(set(found.values())) == len(changes)


def test_a_flipped_bit_shows_on_either_side_of_a_block_boundary(device):
    data = random_bytes(BLOCK_BYTES + 3, device)
    for bit in (0, 8 * BLOCK_BYTES - 1, 8 * BLOCK_BYTES, 8 * len(data) - 1):
        assert checksum(flipped(data, bit)) != checksum(data)


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float32, torch.float64])
def test_flipped_signs_do_not_cancel(device, kind):
    zeros = torch.zeros(1024, dtype=kind, device=device)
    assert checksum(-zeros) != checksum(zeros)


@pytest.mark.parametrize(("rows", "width"), [(5, 1), (5, 6), (5, 4096), (2, BLOCK_BYTES)])
def test_every_order_of_rows_differs(device, rows, width):
    matrix = random_bytes(rows * width, device).view(rows, width)
    orders = list(itertools.permutations(range(rows)))
    assert len({checksum(matrix[list(order)]) for order in orders}) == len(orders)


def test_dtype_and_shape_count():
    zeros = torch.zeros(2, 3, dtype=torch.bfloat16)
    variants = [zeros, zeros.half(), zeros.T, zeros.flatten(), zeros.flatten()[:5]]
    assert len(set(map(checksum, variants))) == len(variants)


def test_strides_alignment_and_device_do_not_count(device):
    matrix = random_bytes(2 * 1501 * 1501, device).view(torch.bfloat16).view(1501, 1501)
    for view in (matrix.T, matrix[1:], matrix[:, 1], matrix[:1, 1], matrix[1, 2], matrix[0].expand(3, -1)):
        copy = torch.empty(view.shape, dtype=torch.int16).copy_(view.view(torch.int16)).view(view.dtype)
        assert checksum(view) == checksum(copy)


def test_a_tensor_is_left_unchanged(device):
    words = torch.arange(100, device=device)
    checksum(words)
    assert words.tolist() == list(range(100))


def test_a_strided_tensor_is_never_copied_whole():
    for block in byte_blocks(torch.ones(1000).expand(4000, -1)):
        assert block.untyped_storage().nbytes() < 1.01 * BLOCK_BYTES


@pytest.mark.gpu
def test_temporary_memory_does_not_grow_with_the_tensor():
    weight = torch.ones(2**27, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    checksum(weight)
    assert torch.cuda.max_memory_allocated() - before < 8 * BLOCK_BYTES
