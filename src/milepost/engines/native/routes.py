"""The experts that each token took. They are kept by slot, like its keys, so a cache hit has them."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from milepost.engines.native.pages import PAGE_TOKENS
from milepost.engines.native.sequence import Sequence
from milepost.models import Mixture
from milepost.trace import Ints


class UnreadRoutes(NamedTuple):
    """A pass's, on their way to the host."""

    routes: Tensor
    copied: torch.cuda.Event | None
    slots: NDArray[np.int64]
    page_copies: list[tuple[int, int]]

    @classmethod
    def of(
        cls, routes: Tensor, slots: NDArray[np.int64], page_copies: list[tuple[int, int]]
    ) -> "UnreadRoutes":
        on_host = routes.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(routes.device).record_event() if routes.is_cuda else None
        return cls(on_host, copied, slots, page_copies)


class RouteCache:
    """On the host. A sequence takes its routes only as it gives up its pages, so a token costs no Python."""

    def __init__(self, mixture: Mixture, pages: int) -> None:
        shape = (len(mixture.layers), mixture.chosen)
        self._pages = np.empty((pages + 1, PAGE_TOKENS, *shape), mixture.route_dtype)
        self._slots = self._pages.reshape(-1, *shape)
        self._owed: list[tuple[Sequence, Ints, slice]] = []
        """Those that left while their last pass was unread, with their pages and their slots among those."""

    def hand_over(self, sequence: Sequence) -> None:
        """What a sequence has is never replaced, even if it is computed again."""
        request, tokens = sequence.request, sequence.tokens
        if not request.sampling.records_routes or len(tokens) == len(request.prompt):
            return
        first_page, skipped = divmod(first := request.known_routes + sequence.routed, PAGE_TOKENS)
        pages = np.array(sequence.pages[first_page:], np.int32)
        slots = slice(skipped, skipped + len(tokens) - 1 - first)
        if tokens[-1] < 0:
            self._owed.append((sequence, pages, slots))
        else:
            self._give(sequence, pages, slots)

    def read(self, unread: UnreadRoutes) -> None:
        """Passes must be read in their order, since a later one may reuse the pages of an earlier one."""
        if unread.copied:
            unread.copied.synchronize()
        self._slots[unread.slots] = unread.routes.numpy()
        if unread.page_copies:
            sources, targets = np.array(unread.page_copies).T
            self._pages[targets] = self._pages[sources]
        while self._owed:
            self._give(*self._owed.pop())

    def _give(self, sequence: Sequence, pages: Ints, slots: slice) -> None:
        sequence.add_routes(self._pages.take(pages, axis=0).reshape(-1, *self._slots.shape[1:])[slots])
