"""Continuous batching: which tokens the next forward pass computes, and in which pages. No tensors."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from milepost.engines.native.pages import PAGE_TOKENS, PagePool, pages_for
from milepost.engines.native.sequence import Scoring, Sequence

_YOUNGEST = -1


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


@dataclass
class Batch:
    chunks: list[Chunk] = field(default_factory=list)
    rows: int = 0
    drawing: list[Sequence] = field(default_factory=list)
    """The sequences that get a new token."""
    drawing_rows: list[int] = field(default_factory=list)
    """For each of them, the row whose logits it is drawn from."""
    scoring: list[tuple[Scoring, slice]] = field(default_factory=list)
    """The positions whose next token is scored."""
    scoring_rows: list[int] = field(default_factory=list)
    """The row of each of those positions."""
    page_copies: list[tuple[int, int]] = field(default_factory=list)
    """(source, target), to copy after the forward pass."""

    def sort_by_adapter(self) -> None:
        """A layer stores all its keys before it attends, so the chunks may come in any order."""
        adapters, lengths = zip(*((c.sequence.adapter, c.end - c.start) for c in self.chunks), strict=True)
        places = np.repeat(adapters, lengths).argsort(kind="stable").argsort()
        self.chunks.sort(key=lambda chunk: chunk.sequence.adapter)
        self.drawing_rows, self.scoring_rows = (
            places[self.drawing_rows].tolist(),
            places[self.scoring_rows].tolist(),
        )


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence gives up its own and waits."""

    def __init__(
        self,
        pool: PagePool,
        max_running: int,
        prefill_tokens: int,
        keeps_contexts: bool = False,
        adapters: int = 1,
    ) -> None:
        self.versions, self._keeps_contexts = [0] * adapters, keeps_contexts
        self._pool, self._max_running, self._prefill_tokens = pool, max_running, prefill_tokens
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Safe to call again."""
        if sequence.pages:
            self._running.remove(sequence)
            self._release(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def change_version(self, version: int, adapter: int = 0) -> None:
        """Its running sequences keep their tokens, and compute their context again unless it is kept."""
        self.versions[adapter] = version
        for index, sequence in reversed(list(enumerate(self._running))):
            # One that is part-way through its prefill starts again either way.
            if sequence.adapter == adapter and not (self._keeps_contexts and _is_decoding(sequence)):
                self._suspend(index)

    def retract(self) -> None:
        """Every running sequence gives up its pages and waits."""
        while self._running:
            self._suspend(_YOUNGEST).preemptions += 1

    def forget_cache(self) -> None:
        self.retract()
        self._pool.forget()

    def next_batch(self) -> Batch:
        self._make_room_for_running()
        # Only the youngest can be part-way through its prefill. Each of the others has one new token.
        batch, budget = self._decode(self._running[:_YOUNGEST]), len(self._running) + self._prefill_tokens
        if self._running:
            self._schedule(self._running[_YOUNGEST], batch, budget)
        while self._waiting and batch.rows < budget and self._admit_from_cache():
            self._schedule(self._running[-1], batch, budget)
        if len(self.versions) > 1 and batch.chunks:
            batch.sort_by_adapter()
        return batch

    def _make_room_for_running(self) -> None:
        for sequence in [s for s in self._running if len(s.tokens) > len(s.pages) * PAGE_TOKENS]:
            while sequence.pages and len(sequence.tokens) > len(sequence.pages) * PAGE_TOKENS:
                if self._pool.free:
                    sequence.pages.append(self._pool.allocate())
                else:
                    self._suspend(_YOUNGEST).preemptions += 1

    def _decode(self, sequences: list[Sequence]) -> Batch:
        """One row for each. These are most of a pass's rows, so it does only what they need."""
        chunks = []
        for sequence in sequences:
            start = sequence.computed
            sequence.computed = end = start + 1
            chunks.append(Chunk(sequence, start, end))
            if end % PAGE_TOKENS <= 1:
                self._publish(sequence, start, end)
        return Batch(chunks, len(chunks), sequences, list(range(len(chunks))))

    def _schedule(self, sequence: Sequence, batch: Batch, budget: int) -> None:
        start = sequence.computed
        sequence.computed = end = min(len(sequence.tokens), start + budget - batch.rows)
        batch.chunks.append(Chunk(sequence, start, end))
        batch.rows += end - start
        self._publish(sequence, start, end)
        if isinstance(sequence, Scoring):
            if (first := max(start, sequence.reusable)) < end:
                batch.scoring.append((sequence, slice(first, end)))
                batch.scoring_rows.extend(range(batch.rows - (end - first), batch.rows))
        elif end == len(sequence.tokens):
            batch.drawing.append(sequence)
            batch.drawing_rows.append(batch.rows - 1)
            if sequence.context_version == self.versions[sequence.adapter]:
                batch.drawing += (twins := self._admit_twins(sequence, batch))
                batch.drawing_rows += [batch.rows - 1] * len(twins)

    def _publish(self, sequence: Sequence, start: int, end: int) -> None:
        """A layer stores its keys before it attends, so even this batch may use the pages that it fills.

        A kept context goes under its old version, where only a later turn that asks for that finds it.
        A page that ends in a placeholder has no name yet, and is published with the next chunk.
        """
        named = end - (sequence.tokens[end - 1] < 0)
        for index in range(max(start - 1, 0) // PAGE_TOKENS, named // PAGE_TOKENS):
            self._pool.publish(sequence.page_key(index, sequence.context_version), sequence.pages[index])

    def _admit_from_cache(self) -> bool:
        sequence = self._waiting[0]
        version = self.versions[sequence.adapter]
        pages, kept = self._cached_pages(sequence, version), sequence.request.kept_version
        if self._keeps_contexts and kept is not None and kept < version:
            kept_pages = self._cached_pages(sequence, kept)
            if len(kept_pages) > len(pages):
                pages, version = kept_pages, kept
        return self._admit(pages, len(pages) * PAGE_TOKENS, version)

    def _cached_pages(self, sequence: Sequence, version: int) -> list[int]:
        pages = []
        for index in range(sequence.reusable // PAGE_TOKENS):
            if (page := self._pool.find(sequence.page_key(index, version))) is None:
                break
            pages.append(page)
        return pages

    def _admit_twins(self, sequence: Sequence, batch: Batch) -> list[Sequence]:
        """Requests next in line with the very same tokens, such as the rest of a group, need no prefill.

        They share the full pages, get a copy of the last one, and draw from the same logits.
        """
        twins = []
        while self._waiting and _are_twins(self._waiting[0], sequence):
            full_pages, rest = divmod(len(sequence.tokens), PAGE_TOKENS)
            shared_pages = sequence.pages[:full_pages].tolist()
            if not self._admit(shared_pages, len(sequence.tokens), sequence.context_version):
                break
            twins.append(self._running[-1])
            if rest:
                batch.page_copies.append((sequence.pages[-1], twins[-1].pages[-1]))
        return twins

    def _admit(self, shared_pages: list[int], computed: int, context_version: int) -> bool:
        sequence = self._waiting[0]
        new_pages = pages_for(len(sequence.tokens)) - len(shared_pages)
        # A spare page for each running sequence keeps a newcomer from being preempted at once.
        needed = new_pages + sum(map(self._pool.is_free, shared_pages)) + len(self._running)
        if len(self._running) == self._max_running or needed > self._pool.free:
            return False
        self._pool.hold(shared_pages)
        sequence.pages.extend(shared_pages + [self._pool.allocate() for _ in range(new_pages)])
        sequence.computed, sequence.context_version = computed, context_version
        if sequence.cached_tokens is None:
            sequence.cached_tokens = computed
        self._running.append(self._waiting.popleft())
        return True

    def _suspend(self, index: int) -> Sequence:
        sequence = self._running.pop(index)
        self._release(sequence)
        self._waiting.appendleft(sequence)
        return sequence

    def _release(self, sequence: Sequence) -> None:
        self._pool.release(sequence.pages)
        del sequence.pages[:]
        sequence.computed = 0


def _are_twins(waiting: Sequence, drawing: Sequence) -> bool:
    are_alike = waiting.tokens == drawing.tokens and waiting.adapter == drawing.adapter
    return are_alike and not isinstance(waiting, Scoring)


def _is_decoding(sequence: Sequence) -> bool:
    return sequence.drawn > 0 and sequence.computed == len(sequence.tokens) - 1
