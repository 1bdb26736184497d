"""An RMS norm in one pass over its input, where diffusers' takes six, most of them in fp32."""

import torch
from torch import Tensor, nn

from milepost.kernels import select_kernels


class HeadNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float, device: torch.device) -> None:
        super().__init__()
        self.weight, self._eps, self._norm = weight, eps, select_kernels(device).head_norm

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4 and x.transpose(1, 2).is_contiguous():  # Heads that attention has put before tokens.
            return self._norm(x.transpose(1, 2), self.weight, self._eps).transpose(1, 2)
        return self._norm(x, self.weight, self._eps)
