"""Where an array of a trainer's state lies between updates: in memory, or in a scratch file."""

import errno
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from milepost.errors import RunError
from milepost.hardware import wait_for_stream
from milepost.trainers.streaming.buckets import Buckets, cut

STAGING_BUFFERS = 2
"""A file has one for reading and one for writing, of a bucket each."""


class Store(Protocol):
    """It starts as zeros. One thread may read while another writes elsewhere.

    Tensors are flat, on any device and of any dtype. A call returns once its copy has ended.
    """

    dtype: torch.dtype

    def read(self, start: int, into: Tensor) -> None: ...

    def write(self, start: int, values: Tensor) -> None: ...

    def flush(self) -> None:
        """Raises RunError if any write so far has been lost."""


def open_store(
    buckets: Buckets, dtype: torch.dtype, device: torch.device, place: str, folder: Path | None
) -> Store:
    if place != "disk":
        return MemoryStore(buckets, dtype, device, on_host=place == "host")
    assert folder, "whoever builds a trainer gives the folder its default"
    return FileStore(buckets, dtype, device, folder)


class MemoryStore:
    def __init__(self, buckets: Buckets, dtype: torch.dtype, device: torch.device, on_host: bool) -> None:
        """`device` is the one that computes."""
        self.dtype, self._size = dtype, buckets.size
        # Pinned in one piece, it would be rounded up to a power of two.
        self.pieces = [
            _host_zeros(size, dtype, device) if on_host else torch.zeros(size, dtype=dtype, device=device)
            for _, size, _ in buckets.all
        ]

    def read(self, start: int, into: Tensor) -> None:
        for number, ours, theirs in cut(start, len(into), self._size):
            _copy(self.pieces[number][ours], into[theirs])

    def write(self, start: int, values: Tensor) -> None:
        for number, ours, theirs in cut(start, len(values), self._size):
            _copy(values[theirs], self.pieces[number][ours])

    def flush(self) -> None:
        """Memory loses nothing."""


class FileStore:
    """Its file has no name, so nothing else can open it, and it goes with its process, however that ends."""

    def __init__(self, buckets: Buckets, dtype: torch.dtype, device: torch.device, folder: Path) -> None:
        self.dtype, self._size, self._folder = dtype, buckets.size, folder
        self._incoming, self._outgoing = (
            _host_zeros(buckets.size, dtype, device) for _ in range(STAGING_BUFFERS)
        )
        nbytes = buckets.elements * dtype.itemsize
        with self._explaining(f"given {nbytes / 2**30:.1f} GiB"):
            folder.mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 - closed with this store
            weakref.finalize(self, file.close)
            self._file = file.fileno()
            file.truncate(nbytes)
            if hasattr(os, "posix_fallocate"):  # So that nothing else can take the space in mid-run.
                os.posix_fallocate(self._file, 0, nbytes)

    def read(self, start: int, into: Tensor) -> None:
        for _, ours, theirs in cut(start, len(into), self._size):
            rest, offset = _bytes(self._incoming[ours]), (start + theirs.start) * self.dtype.itemsize
            with self._explaining("read"):
                while rest:
                    count = _progress(os.preadv(self._file, [rest], offset), rest)
                    rest, offset = rest[count:], offset + count
            _copy(self._incoming[ours], into[theirs])

    def write(self, start: int, values: Tensor) -> None:
        for _, ours, theirs in cut(start, len(values), self._size):
            _copy(values[theirs], self._outgoing[ours])
            rest, offset = _bytes(self._outgoing[ours]), (start + theirs.start) * self.dtype.itemsize
            with self._explaining("written"):
                while rest:
                    count = _progress(os.pwrite(self._file, rest, offset), rest)
                    rest, offset = rest[count:], offset + count

    def flush(self) -> None:
        # A write that fails on its way out of the system's cache is reported here alone.
        # A later read would give the values before it.
        with self._explaining("written"):
            os.fsync(self._file)

    @contextmanager
    def _explaining(self, done: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"train.scratch_dir: the trainer's file in {self._folder} could not be {done}: "
                f"{error.strerror}. Free some space there, or set train.scratch_dir to a folder on another "
                "disk. The same command then resumes from the last checkpoint."
            ) from error


def _progress(count: int, wanted: memoryview) -> int:
    if not count:
        raise OSError(errno.EIO, f"it stopped {len(wanted)} bytes short")
    return count


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data


def _copy(source: Tensor, target: Tensor) -> None:
    target.copy_(source, non_blocking=True)
    for device in {source.device, target.device}:
        wait_for_stream(device)


def _host_zeros(elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Pinned for a GPU, whose copies could not otherwise run beside its kernels."""
    try:
        return torch.zeros(elements, dtype=dtype, pin_memory=device.type == "cuda")
    except RuntimeError as error:
        raise RunError(
            "The host ran out of memory for the trainer's state. Free some, or set train.optimizer_state or "
            f'train.paused_state to "disk", or train.optimizer_moments to "bf16".\n{error}'
        ) from error
