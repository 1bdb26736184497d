"""From the setting `weights.transport` to a transport."""

from pathlib import Path
from typing import Literal

from milepost.accelerators import has_cuda_ipc
from milepost.errors import InputError
from milepost.weights.broadcast import BroadcastTransport
from milepost.weights.delta import DeltaTransport
from milepost.weights.p2p import PeerTransport
from milepost.weights.parcels import ParcelTransport, shared_memory
from milepost.weights.protocol import Transport

TransportName = Literal["cuda-ipc", "shared-memory", "p2p", "broadcast", "disk", "disk-delta"]


def transport_is_available(name: TransportName) -> bool:
    return not _unmet_need(name)


def _unmet_need(name: TransportName) -> str | None:
    match name:
        case "shared-memory":
            return shared_memory.unmet_need()
        case "cuda-ipc" if not has_cuda_ipc():
            return "Linux and an NVIDIA GPU"
    return None


def open_transport(name: TransportName, folder: Path, bucket_bytes: int, timeout_s: float) -> Transport:
    """Only the disk transports use the folder, which need not exist yet. `timeout_s` is the engines' own."""
    if need := _unmet_need(name):
        raise InputError(f'weights.transport is "{name}", which needs {need}. Set it to "auto".')
    match name:
        case "broadcast":
            return BroadcastTransport(bucket_bytes, timeout_s)
        case "p2p":
            return PeerTransport(bucket_bytes, timeout_s)
        case "disk-delta":
            return DeltaTransport(folder)
        case _:
            return ParcelTransport(name, folder)
