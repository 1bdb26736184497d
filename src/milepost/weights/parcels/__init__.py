"""The transports that leave a copy of the weights where engines can map it: in memory, or in a file."""

from milepost.weights.parcels.message import Parcel
from milepost.weights.parcels.receiver import Receiver
from milepost.weights.parcels.transport import ParcelTransport

__all__ = ["Parcel", "ParcelTransport", "Receiver"]
