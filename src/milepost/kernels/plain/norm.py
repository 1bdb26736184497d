"""The residual sum and its RMS norm."""

import torch.nn.functional as F
from torch import Tensor


def add_norm(update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = update + residual
    return F.rms_norm(total.float(), weight.shape, weight.float(), eps).to(total.dtype), total
