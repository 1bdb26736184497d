"""Each low precision's values by its formula, a block at a time."""

import torch

_E2M1 = torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6])
"""The even codes come first, so that they win ties."""


def spread_values(*shape, dtype=torch.float32):
    """Their sizes span many powers of two, within a row and from row to row."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randn(*shape[:-1], 1, generator=generator) * 2 + torch.randn(shape, generator=generator)
    return (torch.randn(shape, generator=generator) * sizes.exp()).to(dtype)


def same_bits(one, other):
    return torch.equal(one.cpu().view(torch.uint8), other.cpu().view(torch.uint8))


def _e4m3(values):
    return values.to(torch.float8_e4m3fn).float()


def _e2m1(values):
    return _E2M1[(values.abs()[..., None] - _E2M1).abs().argmin(-1)] * values.sign()


def reference_rounding(matrix, name):
    matrix = matrix.detach().float()
    if name == "fp8":
        result = matrix.clone()
        for block in (block for rows in result.split(128) for block in rows.split(128, 1)):
            scale = block.abs().max() / 448
            block.copy_(_e4m3(block / scale) * scale)
        return result
    blocks = matrix.reshape(-1, 16 if name == "nvfp4" else 32)
    peaks = blocks.abs().amax(1, keepdim=True)
    if name == "int4":
        lowest, highest = blocks.aminmax(dim=1, keepdim=True)
        scales = (highest.where(highest > -lowest, lowest) / -8).bfloat16().float()
        result = (blocks / scales).round().clamp(-8, 7) * scales
    elif name == "nvfp4":
        unit = peaks.max() / (448 * 6)
        scales = _e4m3((peaks / 6 / unit).clamp(2**-6, 448))
        result = _e2m1(blocks * (1 / unit / scales)) * (scales / (1 / unit))
    else:
        element, largest = {"mxfp8": (_e4m3, 448), "mxfp4": (_e2m1, 6)}[name]
        scales = (2 ** (peaks / largest).double().log2().ceil()).float()
        result = element(blocks / scales) * scales
    return result.view_as(matrix)
