"""What the engine's face asks of the part that batches sequences and runs the model."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from milepost.engines.native.sampler import Drawing
from milepost.engines.native.sequence import Scoring, Sequence


class Pass(NamedTuple):
    sequences: list[Sequence]
    """Those that draw a token."""
    drawing: Drawing | None
    scored: list[Scoring]
    """Those whose scores it completed."""
    read_routes: Callable[[], None] | None = None
    """Hands the sequences their experts. Passes are read in order, each before its tokens."""


class Core(Protocol):
    versions: list[int]
    """Of each adapter, or the model's alone."""
    can_look_ahead: bool
    """Whether a pass can start while sequences hold placeholders for the last one's tokens."""

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None:
        """Safe to call again."""

    def launch(self, unread: Tensor | None) -> Pass | None:
        """`unread` holds the tokens of the pass before, if sequences still have placeholders for them."""

    def change_version(self, version: int, adapter: int) -> None:
        """Its running sequences keep their tokens, and compute their context again unless it is kept."""

    def retract(self) -> None:
        """Every running sequence gives up its part of the cache and waits."""

    def release(self) -> None:
        """Retracts, and gives the cache's memory back. No pass may be under way."""

    def allocate(self) -> None: ...
