"""The transport that writes every version over the last, in memory that receivers keep mapped."""

import threading
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from milepost.models import NamedWeights
from milepost.weights.layout import Layout, erase_stamp
from milepost.weights.parcel import Address, Parcel, TransportName


class Buffer(Protocol):
    @property
    def data(self) -> Tensor: ...

    @property
    def address(self) -> Address: ...

    def free(self) -> None: ...


class BufferedTransport:
    def __init__(self, name: TransportName, allocate: Callable[[Layout], Buffer]) -> None:
        self._name, self._allocate = name, allocate
        # The last is in use. Outgrown ones stay, because CUDA forbids freeing what a receiver has mapped.
        self._buffers: list[Buffer] = []
        self._lock = threading.Lock()

    def publish(self, version: int, weights: NamedWeights) -> Parcel:
        with self._lock:
            layout = Layout(version, weights)
            self._withdraw_parcel()
            if not self._buffers or len(self._buffers[-1].data) < layout.size:
                self._buffers.append(self._allocate(layout))
            buffer = self._buffers[-1]
            for offset, block in layout.blocks():
                buffer.data[offset : offset + len(block)].copy_(block)
            if buffer.data.is_cuda:
                torch.cuda.synchronize(buffer.data.device)
            return layout.parcel(self._name, buffer.address)

    def close(self) -> None:
        with self._lock:
            self._withdraw_parcel()
            while self._buffers:
                self._buffers.pop().free()

    def _withdraw_parcel(self) -> None:
        if self._buffers:
            erase_stamp(self._buffers[-1].data)
