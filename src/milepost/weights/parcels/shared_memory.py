"""A host buffer with no name in any folder, so that the kernel frees it however its processes end."""

import mmap
import os
import sys

import torch
from torch import Tensor

from milepost.errors import RunError
from milepost.weights.parcels.message import MemoryAddress


def unmet_need() -> str | None:
    if sys.platform != "linux" or not os.path.isdir(_files_of(os.getpid())):
        return "Linux, with /proc"
    return None if hasattr(os, "memfd_create") else "a Python that was built with os.memfd_create"


class SharedBuffer:
    def __init__(self, size: int) -> None:
        descriptor = os.memfd_create("milepost-weights")
        self.address = MemoryAddress(pid=os.getpid(), descriptor=descriptor, inode=os.stat(descriptor).st_ino)
        try:
            # Without a reservation, a lack of memory would show as SIGBUS in the middle of a copy.
            os.posix_fallocate(descriptor, 0, size)
            self.data = map_shared_memory(self.address)
        except OSError as error:
            self.free()
            raise RunError(
                f"Cannot share {size:,} bytes of host memory for the weights: {error}. "
                'Set weights.transport to "disk".'
            ) from error

    def free(self) -> None:
        os.close(self.address.descriptor)


def map_shared_memory(address: MemoryAddress) -> Tensor:
    """The mapping lasts as long as the tensor or any view of it."""
    path = f"{_files_of(address.pid)}/{address.descriptor}"
    if os.stat(path).st_ino != address.inode:
        raise FileNotFoundError(f"{path} is now another file")
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


def _files_of(pid: int) -> str:
    return f"/proc/{pid}/fd"
