"""The kernels in Triton. Each has a counterpart of the same name in `milepost.kernels.plain`."""

from milepost.kernels.gpu import (
    attention,
    grouped,
    head_norm,
    norm,
    product,
    quantised,
    rotary,
    swiglu,
    unpacking,
    vocabulary,
    weighted_sums,
)
from milepost.kernels.protocol import Kernels

KERNELS = Kernels(
    product=product.product,
    fp32_product=product.fp32_product,
    grouped_product=grouped.grouped_product,
    grouped_input_gradient=grouped.grouped_input_gradient,
    grouped_weight_gradients=grouped.grouped_weight_gradients,
    pack=quantised.pack,
    unpack=unpacking.unpack,
    direct_product=quantised.direct_product,
    has_instructions=quantised.has_instructions,
    weighted_sums=weighted_sums.weighted_sums,
    weighted_sum_gradients=weighted_sums.weighted_sum_gradients,
    add_norm=norm.add_norm,
    head_norm=head_norm.head_norm,
    rotate=rotary.rotate,
    swiglu=swiglu.swiglu,
    plan_attention=attention.plan_attention,
    normalize=vocabulary.normalize,
    draw=vocabulary.draw,
    logit_gradient=vocabulary.logit_gradient,
)
