"""The transport that writes each version to a file of its own."""

import mmap
import threading
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from milepost.errors import InputError, RunError
from milepost.models import NamedWeights
from milepost.weights.layout import Layout
from milepost.weights.parcel import FileAddress, Parcel


class DiskTransport:
    def __init__(self, folder: Path) -> None:
        self._folder, self._made_folder = folder.absolute(), not folder.exists()
        self._lock = threading.Lock()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f'weights.transport is "disk", but the folder {folder} cannot be made: {error.strerror}. '
                "Set run.dir to a folder that can be written to."
            ) from error
        self._remove_files()  # A killed run leaves its own.

    def publish(self, version: int, weights: NamedWeights) -> Parcel:
        with self._lock:
            layout = Layout(version, weights)
            path = self._folder / f"version-{version:06}-{layout.stamp.hex()}.parcel"
            partial = path.with_suffix(".parcel-partial")
            try:
                _write(layout, partial)
                partial.rename(path)
            except OSError as error:
                partial.unlink(missing_ok=True)
                raise RunError(
                    f"Cannot write {layout.size:,} bytes of weights to {path}: {error.strerror}. "
                    "The disk needs room for two versions."
                ) from error
            self._remove_files(but=path)
            return layout.parcel("disk", FileAddress(path=str(path)))

    def close(self) -> None:
        with self._lock:
            self._remove_files()
            if self._made_folder:
                with suppress(OSError):  # Someone else's files are in it, or it has gone.
                    self._folder.rmdir()

    def _remove_files(self, but: Path | None = None) -> None:
        for path in self._folder.glob("version-*.parcel*"):
            if path != but:
                path.unlink(missing_ok=True)


def _write(layout: Layout, path: Path) -> None:
    with path.open("wb") as file:
        file.truncate(layout.size)
        for offset, block in layout.blocks():
            file.seek(offset)
            file.write(block.cpu().numpy().data)


def map_file(address: FileAddress) -> Tensor:
    """The mapping lasts as long as the tensor or any view of it."""
    with open(address.path, "rb") as file:
        # Copy-on-write, because PyTorch has no read-only tensors.
        return torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
