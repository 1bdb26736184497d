import pytest
import torch

from milepost.kernels.formats import FORMATS
from tests.support.quantised import same_bits, spread_values

pytestmark = pytest.mark.environment("torchao")


@pytest.fixture(params=["spread", "normal"])
def matrix(request, dtype):
    normal = torch.randn(1000, 640, generator=torch.Generator().manual_seed(0)).mul(0.02).to(dtype)
    matrix = normal if request.param == "normal" else spread_values(1000, 640, dtype=dtype)
    matrix[7, :32] = 0
    return matrix


@pytest.mark.parametrize(
    ("name", "element"), [("mxfp8", torch.float8_e4m3fn), ("mxfp4", torch.float4_e2m1fn_x2)]
)
def test_microscaling_has_torchaos_bits(matrix, name, element):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

    scales, codes = to_mx(matrix, element, 32, ScaleCalculationMode.RCEIL)
    ours = FORMATS[name].pack(matrix[None], [len(matrix)])
    assert same_bits(ours[0][0], codes)
    assert same_bits(ours[1][0], scales)
    assert torch.equal(
        FORMATS[name].unpack(ours, [len(matrix)])[0], to_dtype(codes, scales, element, 32, torch.float32)
    )


def test_nvfp4_has_torchaos_bits(matrix):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    theirs = NVFP4Tensor.to_nvfp4(matrix, per_tensor_scale=per_tensor_amax_to_scale(matrix.abs().max()))
    codes, scales, gain = ours = FORMATS["nvfp4"].pack(matrix[None], [len(matrix)])
    assert same_bits(codes[0], theirs.qdata)
    assert same_bits(scales[0], theirs.scale)
    assert gain == 1 / theirs.per_tensor_scale
    # It multiplies by its scale, where files hold the reciprocal to divide by.
    values = FORMATS["nvfp4"].unpack(ours, [len(matrix)])[0]
    torch.testing.assert_close(values, theirs.dequantize(torch.float32), rtol=3e-7, atol=0)
