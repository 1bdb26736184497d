"""The RMS norm of many short rows."""

import torch.nn.functional as F
from torch import Tensor


def head_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
