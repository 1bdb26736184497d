"""Carries one version of named tensors from the trainer's process to engines on the same host, verified."""

from milepost.weights.checksum import checksums
from milepost.weights.parcel import Parcel, TransportName
from milepost.weights.protocol import Transport, TransportError
from milepost.weights.receiver import Receiver
from milepost.weights.selection import open_transport, transport_is_available

__all__ = [
    "Parcel",
    "Receiver",
    "Transport",
    "TransportError",
    "TransportName",
    "checksums",
    "open_transport",
    "transport_is_available",
]
