"""The `disk-delta` transport, for engines that share only a folder with the trainer."""

from milepost.weights.delta.mirror import Mirror
from milepost.weights.delta.transport import DeltaTransport

__all__ = ["DeltaTransport", "Mirror"]
