"""A GPU buffer that other processes map.

It comes from the driver, since PyTorch's own sharing is private, depends on how its allocator is
configured, and leaves files in /dev/shm when a process is killed.
"""

import weakref
from contextlib import ExitStack

import torch
from torch import Tensor

from milepost.accelerators import cuda_driver, has_cuda_ipc
from milepost.errors import RunError
from milepost.weights.parcels.message import GpuAddress

_PAGE_BYTES = 2 * 2**20
"""The driver shares whole pages, and puts other allocations in what is left of one."""


class GpuBuffer:
    def __init__(self, size: int) -> None:
        """On this thread's current GPU."""
        device = torch.cuda.current_device()
        size += -size % _PAGE_BYTES
        torch.cuda.empty_cache()  # The driver cannot allocate what PyTorch holds in reserve.
        with ExitStack() as cleanup:
            try:
                pointer = cuda_driver.allocate(device, size)
                cleanup.callback(cuda_driver.free, device, pointer)
                handle = cuda_driver.export_handle(device, pointer)
            except cuda_driver.DriverError as error:
                raise RunError(
                    f"Cannot share {size:,} bytes of GPU {device} for the weights: {error}. "
                    'Set weights.transport to "shared-memory".'
                ) from error
            self.address = GpuAddress(handle=handle.hex())
            self.data = _DeviceBytes(device, pointer, size).as_tensor()
            self._cleanup = cleanup.pop_all()

    def free(self) -> None:
        self._cleanup.close()


def map_gpu_memory(address: GpuAddress) -> Tensor:
    """On this thread's current GPU. The mapping lasts as long as the tensor or any view of it."""
    if not has_cuda_ipc():
        raise OSError("this process has no GPU")
    device = torch.cuda.current_device()
    pointer = cuda_driver.open_handle(device, bytes.fromhex(address.handle))
    memory = _DeviceBytes(device, pointer, cuda_driver.allocation_size(device, pointer))
    # At exit the driver unmaps it anyway, and another thread may still be reading.
    weakref.finalize(memory, cuda_driver.close_handle, device, pointer).atexit = False
    return memory.as_tensor()


class _DeviceBytes:
    """Memory that PyTorch does not own. A tensor over it keeps this object alive."""

    def __init__(self, device: int, pointer: int, size: int) -> None:
        self._device = torch.device("cuda", device)
        read_only = False
        self.__cuda_array_interface__ = {
            "version": 2,
            "typestr": "|u1",
            "shape": (size,),
            "data": (pointer, read_only),
        }

    def as_tensor(self) -> Tensor:
        torch.cuda.init()
        with torch.cuda.device(self._device):
            return torch.as_tensor(self, device=self._device)
