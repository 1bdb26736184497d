"""From the setting `weights.transport` to a transport."""

from pathlib import Path
from typing import Literal

from milepost.accelerators import has_cuda_ipc
from milepost.errors import InputError
from milepost.weights.broadcast import BroadcastTransport
from milepost.weights.delta import DeltaTransport
from milepost.weights.p2p import PeerTransport
from milepost.weights.parcels import ParcelTransport
from milepost.weights.parcels.shared_memory import has_shared_memory
from milepost.weights.protocol import Transport

TransportName = Literal["cuda-ipc", "shared-memory", "p2p", "broadcast", "disk", "disk-delta"]
_NEEDS = {"shared-memory": "Linux, with memfd_create and /proc", "cuda-ipc": "Linux and an NVIDIA GPU"}


def transport_is_available(name: TransportName) -> bool:
    match name:
        case "shared-memory":
            return has_shared_memory()
        case "cuda-ipc":
            return has_cuda_ipc()
    return True


def open_transport(name: TransportName, folder: Path, bucket_bytes: int, timeout_s: float) -> Transport:
    """Only the disk transports use the folder, which need not exist yet. `timeout_s` is the engines' own."""
    if not transport_is_available(name):
        raise InputError(f'weights.transport is "{name}", which needs {_NEEDS[name]}. Set it to "auto".')
    match name:
        case "broadcast":
            return BroadcastTransport(bucket_bytes, timeout_s)
        case "p2p":
            return PeerTransport(bucket_bytes, timeout_s)
        case "disk-delta":
            return DeltaTransport(folder)
        case _:
            return ParcelTransport(name, folder)
