"""Lets Megatron Core, unmodified, compute on a CPU. Tests put this folder on their ranks' PYTHONPATH.

Megatron Core names the GPU whenever it makes a tensor, so only PyTorch's idea of that name is redirected.
"""

import sys


def redirect():
    import torch

    zeros = torch.zeros
    torch.zeros = lambda *args, device=None, **more: zeros(
        *args, device="cpu" if device == "cuda" else device, **more
    )
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.current_stream = lambda *_: None
    torch.cuda.is_current_stream_capturing = lambda: False


class BeforeTheBackend:
    """Most processes that inherit the path are no ranks, and should not pay for PyTorch."""

    def find_spec(self, name, path, target=None):
        if name == "milepost.trainers.megatron.backend":
            redirect()


sys.meta_path.insert(0, BeforeTheBackend())
