"""The kernels in plain PyTorch: the CPU path, and the reference for the Triton ones."""

from milepost.kernels.plain import (
    attention,
    experts,
    head_norm,
    norm,
    product,
    quantised,
    rotary,
    swiglu,
    vocabulary,
)
from milepost.kernels.protocol import Kernels

KERNELS = Kernels(
    product=product.product,
    fp32_product=product.fp32_product,
    grouped_product=experts.grouped_product,
    grouped_input_gradient=experts.grouped_input_gradient,
    grouped_weight_gradients=experts.grouped_weight_gradients,
    pack=quantised.pack,
    unpack=quantised.unpack,
    direct_product=quantised.direct_product,
    has_instructions=quantised.has_instructions,
    weighted_sums=experts.weighted_sums,
    weighted_sum_gradients=experts.weighted_sum_gradients,
    add_norm=norm.add_norm,
    head_norm=head_norm.head_norm,
    rotate=rotary.rotate,
    swiglu=swiglu.swiglu,
    plan_attention=attention.TiledAttention,
    normalize=vocabulary.normalize,
    draw=vocabulary.draw,
    logit_gradient=vocabulary.logit_gradient,
)
