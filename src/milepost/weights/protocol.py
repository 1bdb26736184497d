"""What every transport promises."""

from typing import Protocol

from milepost.models import NamedWeights
from milepost.weights.parcel import Parcel


class TransportError(ValueError):
    """A parcel cannot be received. The message names the tensor or the cause."""


class Transport(Protocol):
    def publish(self, version: int, weights: NamedWeights) -> Parcel:
        """Blocks, on any thread. No tensor may change until it returns, and any may afterwards.

        The parcel can be received any number of times, until the next `publish` or `close`. So engines must
        have finished copying from it by then.
        """

    def close(self) -> None:
        """Frees all that the transport holds. Stop the engines first."""
