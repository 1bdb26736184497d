"""The kernels in Triton. Each has a counterpart of the same name in `milepost.kernels.plain`."""

from milepost.kernels.gpu import attention, norm, product, rotary, swiglu, vocabulary
from milepost.kernels.protocol import Kernels

KERNELS = Kernels(
    product=product.product,
    add_norm=norm.add_norm,
    rotate=rotary.rotate,
    swiglu=swiglu.swiglu,
    plan_attention=attention.TiledAttention,
    normalize=vocabulary.normalize,
    draw=vocabulary.draw,
    logit_gradient=vocabulary.logit_gradient,
)
