"""From the setting `weights.transport` to a transport."""

from pathlib import Path

from milepost.errors import InputError
from milepost.weights.buffered import BufferedTransport
from milepost.weights.cuda_ipc import GpuBuffer, has_cuda_ipc
from milepost.weights.disk import DiskTransport
from milepost.weights.parcel import TransportName
from milepost.weights.protocol import Transport
from milepost.weights.shared_memory import SharedBuffer, has_shared_memory

_NEEDS = {"shared-memory": "Linux, with memfd_create and /proc", "cuda-ipc": "Linux and an NVIDIA GPU"}


def transport_is_available(name: TransportName) -> bool:
    match name:
        case "shared-memory":
            return has_shared_memory()
        case "cuda-ipc":
            return has_cuda_ipc()
        case "disk":
            return True


def open_transport(name: TransportName, folder: Path) -> Transport:
    """Only "disk" uses the folder, which need not exist yet."""
    if not transport_is_available(name):
        raise InputError(f'weights.transport is "{name}", which needs {_NEEDS[name]}. Set it to "auto".')
    match name:
        case "shared-memory":
            return BufferedTransport(name, SharedBuffer)
        case "cuda-ipc":
            return BufferedTransport(name, GpuBuffer)
        case "disk":
            return DiskTransport(folder)
