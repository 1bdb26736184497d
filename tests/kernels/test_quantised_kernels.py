"""The kernels of low precisions against the formats' own quantisers: on a GPU, or in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from milepost.accelerators import gpu_of
from milepost.kernels import select_kernels
from milepost.kernels.elements import from_e2m1
from milepost.kernels.formats import FORMATS, FP8, INT4
from milepost.kernels.plain import KERNELS as PLAIN
from milepost.kernels.quantised import Recipe, packed_product, quantised_linear, rounded_tokens
from tests.support.models import relative_error
from tests.support.quantised import reference_rounding, same_bits, spread_values

gpu = pytest.importorskip("milepost.kernels.gpu", reason="needs Triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 5e-3}
RUNS = torch.tensor([70, 0, 1])
needs_fp8 = pytest.mark.skipif(
    DEVICE.type == "cuda" and not gpu_of(DEVICE).has_hopper_instructions, reason="needs FP8 instructions"
)


# The interpreter's bf16 products are wrong.
@pytest.fixture(
    params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=["fp32", "bf16"]
)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(autouse=True)
def rounding_as_a_gpu(monkeypatch):
    """The interpreter does not round to the nearest even number when it narrows one."""
    if DEVICE.type == "cuda":
        return
    narrow = {"fp8e4nv": (torch.float8_e4m3fn, torch.uint8), "bf16": (torch.bfloat16, torch.uint16)}

    def convert(values, source, target, mode):
        if source.name in narrow:
            wide = torch.tensor(values).view(narrow[source.name][0]).float()
            return wide.numpy().astype(target.name.replace("fp", "float"))
        return torch.tensor(values).to(narrow[target.name][0]).view(narrow[target.name][1]).numpy()

    monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert)


def moved(matrices):
    return matrices._replace(fields=[field.to(DEVICE) for field in matrices.fields])


def expected_product(x, matrices, counts):
    weights = PLAIN.unpack(matrices, torch.float64)
    if counts is None:
        return x.double() @ weights.flatten(0, 1).T
    return torch.cat([run.double() @ w.T for run, w in zip(x.split(counts.tolist()), weights, strict=True)])


@pytest.mark.parametrize(
    ("kind", "shape", "heights"),
    [
        pytest.param(FP8, (2, 200, 328), (160, 40), marks=needs_fp8),
        pytest.param(FP8, (37, 1, 200), (1,), marks=needs_fp8),
        (INT4, (2, 50, 160), (40, 10)),
    ],
    ids=["fp8", "fp8-tokens", "int4"],
)
@pytest.mark.parametrize("is_turned", [False, True])
def test_a_quantiser_has_its_formats_bits(kind, shape, heights, is_turned, dtype):
    values = spread_values(*shape, dtype=dtype)
    values[1, :, :128] = 0
    values[0, 0, 32:34] = values.abs().max() * torch.tensor([1, -1])
    ours = values.to(DEVICE)
    ours = ours.permute(2, 1, 0).contiguous().permute(2, 1, 0) if is_turned else ours
    pack = gpu.quantisers.pack_fp8 if kind is FP8 else gpu.quantisers.pack_int4
    for field, expected in zip(pack(ours, heights).fields, kind.pack(values, heights), strict=True):
        assert same_bits(field.contiguous(), expected)
    ours[0, 0, 5] = torch.nan
    assert pack(ours, heights).fields[1][0, 0, 0].isnan()


@pytest.mark.parametrize("name", FORMATS)
def test_unpacking_has_its_formats_bits(name, dtype):
    values = spread_values(2, 140, 300 if name == "fp8" else 288)
    matrices = PLAIN.pack(FORMATS[name], values, (130, 10))
    assert torch.equal(gpu.unpacking.unpack(moved(matrices), dtype).cpu(), PLAIN.unpack(matrices, dtype))


@pytest.mark.parametrize("counts", [None, RUNS], ids=["dense", "experts"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_tile_that_unpacks_on_the_way(name, counts, dtype):
    x, weights = torch.randn(71, 288).to(dtype), torch.randn(1 if counts is None else 3, 40, 288)
    matrices, runs = PLAIN.pack(FORMATS[name], weights, (30, 10)), counts is not None and counts.to(DEVICE)
    for tile in gpu.unpacking.TILES:
        result = gpu.unpacking.multiply(tile, x.to(DEVICE), moved(matrices), None if counts is None else runs)
        assert relative_error(result, expected_product(x, matrices, counts)) < TOLERANCE[dtype]


@needs_fp8
@pytest.mark.parametrize("counts", [None, RUNS], ids=["dense", "experts"])
@pytest.mark.parametrize("heights", [(128, 128), (136, 8)], ids=str)
def test_every_fp8_tile(heights, counts, dtype):
    x, weights = spread_values(71, 160, dtype=dtype), spread_values(3, sum(heights), 160)
    matrices = PLAIN.pack(FP8, weights[:1] if counts is None else weights, heights)
    expected = expected_product(rounded_tokens(x.float(), FP8, PLAIN), matrices, counts)
    runs = None if counts is None else counts.to(DEVICE)
    for tile in gpu.fp8.TILES:
        result = gpu.fp8.multiply(tile, x.to(DEVICE), moved(matrices), runs)
        assert relative_error(result, expected) < max(TOLERANCE[dtype], 1e-3)  # Its sums have 14 bits.


@pytest.mark.parametrize("copies", [1, 3], ids=["dense", "experts"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_row_does_not_depend_on_its_batch_or_its_kernel(name, copies, device):
    rows, size, dtype = (3000, 2048, torch.bfloat16) if device.type == "cuda" else (300, 160, torch.float32)
    x, kernels = spread_values(rows, size).to(device, dtype), select_kernels(device)
    matrices = kernels.pack(FORMATS[name], torch.randn(copies, size, size).to(device, dtype), (size,))

    def product(x):
        counts = torch.tensor([0, len(x), 0], device=device) if copies > 1 else None
        return packed_product(x, matrices, counts, kernels)

    whole = product(x)
    for count in [1, 7, 64, 100, 257] + [0] * (copies > 1):
        assert torch.equal(product(x[5 : 5 + count].clone()), whole[5 : 5 + count])
    if device.type == "cuda":  # Or the fast kernels would not be the ones under test.
        counts = torch.tensor([0, 7, 0], device=device) if copies > 1 else None
        assert kernels.direct_product(x[:7], matrices, counts) is not None


@pytest.mark.gpu
@needs_fp8
@pytest.mark.parametrize("shape", [(1, 1024, 12288), (1, 6144, 1024)], ids=str)
def test_the_librarys_fp8_product_has_our_bits_for_any_rows(shape):
    x, weights = (torch.randn(size).to(DEVICE, torch.bfloat16) for size in ((40000, shape[2]), shape))
    matrices = gpu.quantisers.pack_fp8(weights, shape[1:2])
    if not gpu.fp8._suits_library(matrices, x.dtype):
        pytest.skip("this cuBLAS has no such product")
    ours = gpu.fp8.multiply(gpu.fp8.TILES[-1], x, matrices)
    for rows in [*range(129, 9000, 128), 16384, len(x)]:
        assert torch.equal(gpu.fp8.product(x[:rows], matrices, None), ours[:rows])


@pytest.mark.parametrize(
    ("counts", "inputs"),
    [(None, 160), (None, 256), (torch.tensor([0, 150, 51]), 160)],
    ids=["dense", "whole blocks", "experts"],
)
def test_fp8_gradients_are_products_of_rounded_operands(counts, inputs, device):
    def by_row(matrix):
        return torch.cat([reference_rounding(row[None], "fp8") for row in matrix])

    sizes = [201] if counts is None else counts.tolist()
    x, grad, weights = spread_values(201, inputs), torch.randn(201, 144), torch.randn(len(sizes), 144, inputs)
    leaves = [own.to(device, copy=True).requires_grad_() for own in (x, weights)]
    runs, recipe = None if counts is None else counts.to(device), Recipe(FP8, (144,), True)
    quantised_linear(*leaves, runs, recipe, select_kernels(device)).backward(grad.to(device))

    pairs = zip(by_row(grad).split(sizes), weights, strict=True)
    x_grad = torch.cat([run @ reference_rounding(weight, "fp8") for run, weight in pairs])
    weight_grad = by_row(grad.T) @ by_row(x.T).T if counts is None else grad[150:].T @ by_row(x[150:])
    assert relative_error(leaves[0].grad, x_grad) < 1e-3
    assert relative_error(leaves[1].grad[-1], weight_grad) < 1e-3


class TestBlockScaled:
    """A stand-in has the place of Blackwell. PyTorch itself checks the shapes, dtypes and layouts."""

    @pytest.fixture(autouse=True)
    def blackwell(self, monkeypatch):
        real = F.scaled_mm

        def values(codes, scales, size):
            numbers = codes.float() if size == 32 else from_e2m1(codes.view(torch.uint8))
            row, run = torch.arange(len(codes))[:, None], torch.arange(numbers.shape[1]) // size
            tile = row // 128 * -(-numbers.shape[1] // (4 * size)) + run // 4
            return numbers * scales.float()[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + run % 4]

        def scaled_mm(*arguments):
            real(*(own.to("meta") if isinstance(own, torch.Tensor) else own for own in arguments))
            a, b, a_scales, scaling, b_scales = arguments[:5]
            size = 32 if scaling == F.ScalingType.BlockWise1x32 else 16
            return PLAIN.product(values(a, a_scales, size), values(b.T, b_scales, size)).bfloat16()

        monkeypatch.setattr(F, "scaled_mm", scaled_mm)
        monkeypatch.setattr(gpu.block_scaled, "gpu_of", lambda own: gpu_of(own)._replace(capability=(10, 0)))
        yield
        gpu.block_scaled._passes_trial.cache_clear()

    @pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
    def test_it_gives_the_values_of_unpacking(self, name):
        x, matrices = spread_values(150, 96), PLAIN.pack(FORMATS[name], spread_values(1, 160, 96), (96, 64))
        assert gpu.block_scaled.serves(FORMATS[name], (160, 96), x.device)
        result = gpu.quantised.direct_product(x, matrices, None)
        assert relative_error(result, packed_product(x, matrices, None, PLAIN)) < TOLERANCE[torch.bfloat16]
        assert gpu.quantised.direct_product(x, matrices, torch.tensor([len(x)])) is None  # One rank's expert.

    @pytest.mark.parametrize(
        ("fault", "message"),
        [
            (lambda sums: sums.roll(1, 0), "other values"),
            (lambda sums: sums * (1 + len(sums) * 2e-6) + 1e-6 * len(sums), "depend on its batch"),
            (lambda sums: sums.view(7), "invalid for input"),
        ],
    )
    def test_a_faulty_library_is_turned_off(self, fault, message, monkeypatch):
        sound = F.scaled_mm
        monkeypatch.setattr(F, "scaled_mm", lambda *arguments: fault(sound(*arguments)))
        with pytest.warns(UserWarning, match=message):
            assert not gpu.block_scaled.serves(FORMATS["mxfp8"], (32, 64), torch.device("cpu"))
