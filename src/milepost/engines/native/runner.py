"""Runs the decoder over a batch, with keys and values in the paged cache."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, repeat
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from milepost.engines.native.adapters import AdapterBank
from milepost.engines.native.graphs import GraphPool
from milepost.engines.native.pages import PAGE_TOKENS, SCRATCH_PAGE, pages_for
from milepost.engines.native.routes import UnreadRoutes
from milepost.engines.native.scheduler import Batch, Chunk
from milepost.hardware import staged, upload, wait_for_stream
from milepost.kernels import Attention, Cache, ReplannedAttention, Segments, enumerate_runs, starts_of
from milepost.models import Architecture, Decoder
from milepost.trace import Ints

_GRAPHED_PREFILL_ROWS = 512
"""A short prefill beside the running sequences is bound by kernel launches too, so it also gets a graph."""
_SEGMENT_BYTES = 2 * 2**20
"""PyTorch takes GPU memory in multiples of this, and lends what is left over to other tensors."""


def cache_bytes_per_token(architecture: Architecture, dtype: torch.dtype) -> int:
    return architecture.layers * 2 * architecture.key_heads * architecture.head_dim * dtype.itemsize


class _Outputs(NamedTuple):
    hidden: Tensor
    routes: Tensor | None


@dataclass(frozen=True)
class _Graph:
    """A captured forward pass for a fixed number of rows, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    attention: ReplannedAttention
    outputs: _Outputs


class Runner:
    def __init__(self, model: Decoder, pages: int, max_running: int, bank: AdapterBank | None = None) -> None:
        self._model, self._pages, self._max_running, self._bank = model, pages, max_running, bank
        self._graphs: dict[int, _Graph] = {}
        self._unread = torch.zeros(max_running, dtype=torch.long, device=model.device)
        """What placeholders stand for, at an address that graphs can know."""
        self._missed_sizes: set[int] = set()
        self._pool = GraphPool(model.device) if model.device.type == "cuda" else None
        most_rows = max_running + _GRAPHED_PREFILL_ROWS
        self._largest_graph = _graph_rows(most_rows)
        self.allocate()
        if self._pool:
            sizes = {_graph_rows(rows + 1) for rows in range(most_rows)}
            for rows in sorted(sizes, reverse=True):  # The rest then fit in the memory of the first.
                self._forward(*self._blank(rows))  # Compiles and checks the kernels, which a capture cannot.
                self._capture(rows, self._pool)

    def allocate(self) -> None:
        """Takes the cache's memory, as a block of its own: any neighbour would keep it from the driver."""
        model, shape = self._model, self._model.architecture
        size = (shape.layers, self._pages + 1, PAGE_TOKENS, 2 * shape.key_heads, shape.head_dim)
        elements = math.prod(size)
        padding = -elements % (_SEGMENT_BYTES // model.dtype.itemsize)
        if self._pool:
            torch.cuda.empty_cache()
        block = torch.empty(elements + padding, dtype=model.dtype, device=model.device)
        self._cache = block[:elements].view(size)
        self._slots = self._cache.flatten(1, 2)

    def release(self) -> None:
        """Gives the cache back, with the graphs that know its address. No pass may be under way."""
        if (storage := self._cache.untyped_storage()).resizable():
            storage.resize_(0)  # The traceback of a pass that failed would still hold it.
        del self._cache, self._slots
        self._graphs.clear()
        self._missed_sizes.clear()
        if self._pool:
            self._pool.renew()
            torch.cuda.empty_cache()

    def run(self, batch: Batch, unread: Tensor | None) -> tuple[Tensor, UnreadRoutes | None]:
        """The hidden states of the batch's drawing rows, and then of its scoring rows. It waits for nothing.

        `unread` holds the tokens of the pass before, if sequences still have placeholders for them.
        """
        device = self._model.device
        rows = upload(np.array(batch.drawing_rows + batch.scoring_rows, np.int64), device)
        if unread is not None:
            self._unread[: len(unread)].copy_(unread)
        if graph := self._graph_for(_graph_rows(batch.rows)):
            inputs, segments = _lay_out(batch.chunks, padding=graph.inputs.shape[1] - batch.rows)
            graph.inputs.copy_(staged(inputs, device), non_blocking=True)
            graph.attention.replan(segments)
            graph.graph.replay()
            hidden, routes = graph.outputs
        else:
            inputs, segments = _lay_out(batch.chunks, padding=0)
            hidden, routes = self._forward(upload(inputs, device), self._model.plan_attention(segments))
        if batch.page_copies:
            sources, targets = upload(batch.page_copies, device).unbind(1)
            self._cache[:, targets] = self._cache[:, sources]
        hidden, slots = hidden.index_select(0, rows), inputs[2, : batch.rows]
        return hidden, None if routes is None else UnreadRoutes.of(
            routes[: batch.rows], slots, batch.page_copies
        )

    def _forward(self, inputs: Tensor, attention: Attention) -> _Outputs:
        tokens, positions, slots, adapters = inputs
        tokens = torch.where(tokens < 0, self._unread[(~tokens).clamp_(min=0)], tokens)
        chosen: list[Tensor] = []
        if self._bank:
            self._bank.begin_pass(adapters)

        def record(layer: int, experts: Tensor) -> Tensor:
            chosen.append(experts)
            if self._bank:
                self._bank.route(experts)
            return experts

        hidden = self._model.forward(
            tokens, positions, attention, route=record, cache=Cache(self._slots, slots)
        )
        if not (mixture := self._model.architecture.mixture):
            return _Outputs(hidden, None)
        return _Outputs(hidden, torch.stack(chosen, dim=1).to(getattr(torch, mixture.route_dtype.name)))

    def _graph_for(self, rows: int) -> _Graph | None:
        """After a release, a size is captured on its second use, since that costs more than a plain pass.

        The plain pass also sets up what libraries keep for each thread, which a capture cannot.
        """
        if rows not in self._graphs and self._pool and rows <= self._largest_graph:
            if rows in self._missed_sizes:
                self._capture(rows, self._pool)
            self._missed_sizes.add(rows)
        return self._graphs.get(rows)

    def _blank(self, rows: int) -> tuple[Tensor, Attention]:
        """A pass of padding alone, with room for the longest page table of so many rows."""
        pages = min(rows, self._max_running) * pages_for(self._model.architecture.context_tokens) + 1
        padding, segments = _lay_out([], padding=rows, padding_pages=pages)
        return upload(padding, self._model.device), self._model.plan_attention(segments)

    def _capture(self, rows: int, pool: GraphPool) -> None:
        inputs, attention = self._blank(rows)
        wait_for_stream(self._model.device)  # Starting a capture writes to memory that this may still use.
        with pool.capturing() as graph:
            outputs = self._forward(inputs, attention)
        self._graphs[rows] = _Graph(graph, inputs, cast(ReplannedAttention, attention), outputs)


def _graph_rows(rows: int) -> int:
    step = 8 if rows <= 32 else 32 if rows <= 256 else 64 if rows <= 512 else 128
    return -(-rows // step) * step


def _lay_out(chunks: list[Chunk], padding: int, padding_pages: int = 1) -> tuple[NDArray[np.int64], Segments]:
    """The `[4, rows]` tokens, positions, slots and adapters of the chunks, and their segments.

    Each padding row is token 0 at position 0 of the scratch page, with the adapter of the row before it.
    """
    # A pass has many chunks, so each column is taken from all of them at once.
    sequences, starts, ends = zip(*chunks, strict=True) if chunks else ((), (), ())
    tokens = b"".join([sequence.tokens[start:end] for sequence, start, end in chunks]) + bytes(4 * padding)
    pages, adapters = [s.pages for s in sequences], [s.adapter for s in sequences]
    scratch = np.full(padding_pages if padding else 0, SCRATCH_PAGE, dtype=np.int32)

    def column(values: Iterable[int], filler: int) -> Ints:
        return np.fromiter(chain(values, repeat(filler, padding)), np.int32, len(chunks) + padding)

    first_positions, table = column(starts, 0), np.frombuffer(b"".join([*pages, scratch.data]), np.int32)
    lengths, table_starts = column(ends, 1) - first_positions, starts_of(column(map(len, pages), 0))
    segments = Segments(lengths, first_positions, table_starts, table, PAGE_TOKENS)
    owners, offsets = enumerate_runs(lengths)
    positions = first_positions[owners] + offsets
    inputs = [
        np.frombuffer(tokens, np.int32),
        positions,
        segments.slots(owners, positions),
        column(adapters, adapters[-1] if adapters else 0)[owners],
    ]
    return np.array(inputs, dtype=np.int64), segments
