"""A fixed ring of buffers: while one bucket is computed, the next is read and the last is written."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from milepost.trainers.streaming.buckets import Bucket, Buckets
from milepost.trainers.streaming.stores import Store

SLOTS = 3


class Ring:
    def __init__(self, stores: Sequence[Store], buckets: Buckets, device: torch.device) -> None:
        self._stores, self._buckets = stores, buckets.all
        self._slots = [
            [torch.zeros(buckets.size, dtype=store.dtype, device=device) for store in stores]
            for _ in range(SLOTS)
        ]
        self._streams = [torch.cuda.Stream(device) if device.type == "cuda" else None for _ in range(2)]

    def walk(self, update: Callable[[Bucket, list[Tensor]], None]) -> None:
        """`update` changes a bucket's values in place, a tensor for each store. All is stored on return."""
        writes = deque[Future[None]]()
        with _Lane(self._streams[0]) as reader, _Lane(self._streams[1]) as writer:
            reading = reader.start(self._read, 0)
            for number, bucket in enumerate(self._buckets):
                reading.result()
                if len(writes) == SLOTS - 1:  # The oldest is of the slot that the next bucket takes.
                    writes.popleft().result()
                if number + 1 < len(self._buckets):
                    reading = reader.start(self._read, number + 1)
                update(bucket, self._values(number))
                writes.append(writer.start(self._write, number))
            for write in writes:
                write.result()
        for store in self._stores:
            store.flush()

    def _values(self, number: int) -> list[Tensor]:
        return [buffer[: self._buckets[number].size] for buffer in self._slots[number % SLOTS]]

    def _read(self, number: int) -> None:
        for store, values in zip(self._stores, self._values(number), strict=True):
            store.read(self._buckets[number].start, values)

    def _write(self, number: int) -> None:
        for store, values in zip(self._stores, self._values(number), strict=True):
            store.write(self._buckets[number].start, values)


class _Lane(ThreadPoolExecutor):
    """A thread for the transfers in one direction, which on a GPU has a stream of its own."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        super().__init__(1, thread_name_prefix="optimizer")
        self._stream = stream

    def start(self, transfer: Callable[[int], None], number: int) -> Future[None]:
        """It follows all that the caller has launched so far."""
        if (stream := self._stream) is None:
            return self.submit(transfer, number)
        launched = torch.cuda.current_stream(stream.device).record_event()

        def on_stream() -> None:
            torch.cuda.set_device(stream.device)
            with torch.cuda.stream(stream):
                stream.wait_event(launched)
                transfer(number)

        return self.submit(on_stream)
