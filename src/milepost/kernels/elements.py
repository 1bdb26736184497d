"""Single numbers in few bits. EnMm has n bits of exponent and m of mantissa. Ties round to the even code."""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E4M3_MAX, E2M1_MAX = 448.0, 6.0
_FP32_MANTISSA_BITS = 23


def to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)


def to_e2m1(values: Tensor) -> Tensor:
    """Two to a byte. Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and 8 is the sign."""
    sizes = values.abs().clamp_(max=E2M1_MAX)
    # The steps are 0.5, 1 and 2, and in each range the code at its own step is the least of the three.
    codes = (sizes * 2).round_()
    torch.minimum(codes, sizes.round().add_(2), out=codes)
    torch.minimum(codes, sizes.mul_(0.5).round_().add_(4), out=codes)
    return to_nibbles(codes.to(torch.uint8).add_(values.signbit(), alpha=8))


def from_e2m1(pairs: Tensor) -> Tensor:
    """In the right places, its bits are an fp16 number that is 2**14 times too small."""
    codes = from_nibbles(pairs).to(torch.int16)
    return ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float().mul_(2**14)


def to_e8m0(scales: Tensor) -> Tensor:
    """The biased exponents of the next powers of two, from fp32."""
    bits = scales.abs().view(torch.int32)  # A NaN may have a sign.
    exponents = (bits - 1 >> _FP32_MANTISSA_BITS) + 1
    return exponents.clamp_(max=255).to(torch.uint8)


def from_e8m0(exponents: Tensor) -> Tensor:
    return (exponents.int() << _FP32_MANTISSA_BITS).view(torch.float32)


def to_nibbles(codes: Tensor) -> Tensor:
    """The first of two neighbours takes the low half of their byte."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def from_nibbles(pairs: Tensor) -> Tensor:
    """Spread over 16 bits, the halves are bytes. That is quicker than interleaving them."""
    words = pairs.to(torch.int16)
    return ((words | words << 4) & 0x0F0F).view(torch.uint8)
