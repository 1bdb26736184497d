import pytest
import torch

from milepost.kernels.elements import from_e2m1, to_e2m1
from milepost.kernels.formats import FORMATS
from tests.support.quantised import reference_rounding, same_bits, spread_values

every_format = pytest.mark.parametrize("name", FORMATS)


def pack(name, matrix):
    return [field[0].cpu() for field in FORMATS[name].pack(matrix[None], [len(matrix)])]


def rounded(name, copies, heights):
    return FORMATS[name].unpack(FORMATS[name].pack(copies, heights), heights)


@pytest.mark.gpu
@every_format
def test_a_gpu_packs_as_a_cpu_does(name, dtype):
    matrix = spread_values(300, 320, dtype=dtype)
    assert all(map(same_bits, pack(name, matrix.cuda()), pack(name, matrix)))


def test_compressed_tensors_reads_int4s_integers():
    from compressed_tensors.compressors import unpack_from_int32

    matrix = spread_values(40, 96)
    codes, scales, shape = pack("int4", matrix)
    integers = unpack_from_int32(codes, 4, shape)
    assert torch.equal(integers * scales.float().repeat_interleave(32, 1), reference_rounding(matrix, "int4"))


@every_format
def test_unpacking_gives_the_formats_values(name, dtype, device):
    matrix = spread_values(300, 320, dtype=dtype)
    result = rounded(name, matrix[None].to(device), [300])[0].cpu()
    assert torch.equal(result, reference_rounding(matrix, name))


@pytest.mark.parametrize("shape", [(1, 1), (5, 127), (128, 128), (129, 257)])
def test_fp8_takes_any_shape(shape):
    matrix = spread_values(*shape)
    assert torch.equal(rounded("fp8", matrix[None], shape[:1])[0], reference_rounding(matrix, "fp8"))


@every_format
def test_fields_say_what_packing_gives(name):
    expected = [(field.shape, field.dtype) for field in FORMATS[name].fields(130, 160)]
    assert [(field.shape, field.dtype) for field in pack(name, spread_values(130, 160))] == expected


@every_format
def test_no_scale_reaches_into_another_copy(name, device):
    for heights in ([1], [130, 40, 40]):
        copies = spread_values(5, sum(heights), 160).to(device)
        alone = torch.cat([rounded(name, copy[None], heights) for copy in copies])
        assert torch.equal(rounded(name, copies, heights), alone)


def test_fp8_blocks_start_anew_in_each_matrix_of_a_stack():
    stack = spread_values(210, 160)
    apart = torch.cat([reference_rounding(matrix, "fp8") for matrix in stack.split([130, 40, 40])])
    assert torch.equal(rounded("fp8", stack[None], [130, 40, 40])[0], apart)


@every_format
def test_zeros_stay_zero_and_what_is_no_number_stays_so(name, device):
    tokens = torch.zeros(4, 1, 64, device=device)
    tokens[1:, 0, 3] = torch.tensor([torch.nan, -torch.nan, torch.inf])
    result = rounded(name, tokens, [1])
    assert not result[0].any()
    assert not result[1:, 0, 3].isfinite().any()
    assert rounded(name, tokens[:0], [1]).shape == (0, 1, 64)


def test_e2m1_rounds_ties_to_even_codes_and_saturates():
    given = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.01, 100, 0.26])
    expected = torch.tensor([0, 1, 1, 2, 2, 4, 4, 6, 6, 0.5])
    assert torch.equal(from_e2m1(to_e2m1(torch.stack([given, -given]))), torch.stack([expected, -expected]))


def test_int4_takes_under_three_tenths_of_bf16s_bytes():
    matrix = spread_values(1024, 256, dtype=torch.bfloat16)
    assert sum(field.nbytes for field in pack("int4", matrix)) < 0.3 * matrix.nbytes


def test_int4_keeps_each_runs_largest_value_and_uses_all_sixteen_codes():
    runs = torch.linspace(-7, 8, 32) * torch.tensor([[1.0], [-1.0]])
    assert torch.equal(rounded("int4", runs[None], [2])[0], runs.round())
    runs[0, 0] = -8  # Of two that are equally large, only one can be kept.
    assert rounded("int4", runs[None], [2])[0, 0, [0, -1]].tolist() == [-8, 7]
