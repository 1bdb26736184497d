"""Who holds each page of the key-value cache, and which pages can be found again by their content."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

PAGE_TOKENS = 16
SCRATCH_PAGE = 0
"""Never handed out. The padding rows of a CUDA graph write here."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def root_key(version: int, adapter: int) -> bytes:
    """Starts every chain of keys, so that the pages of some weights are never found under others."""
    return (adapter << 64 | version).to_bytes(16, "little")


def next_key(previous: bytes, tokens: bytes) -> bytes:
    """Names a full page by its tokens and all before them."""
    return hashlib.blake2b(previous + tokens, digest_size=16).digest()


class PagePool:
    """A page that nobody holds stays findable until its room is needed, least recently used first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * (size + 1)
        self._free = OrderedDict.fromkeys(range(1, size + 1))
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def is_free(self, page: int) -> bool:
        return page in self._free

    def allocate(self) -> int:
        page, _ = self._free.popitem(last=False)
        if key := self._keys.pop(page, None):
            del self._pages[key]
        self._holders[page] = 1
        return page

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._free.pop(page, None)
            self._holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # The end of a sequence is evicted first, because it is useless without its start.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._keys)

    def publish(self, key: bytes, page: int) -> None:
        if key not in self._pages and page not in self._keys:
            self._pages[key], self._keys[page] = page, key

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def forget(self) -> None:
        """For when the pages have lost their content."""
        self._pages.clear()
        self._keys.clear()
