"""The engine's side of every transport."""

from functools import lru_cache

from torch import Tensor

from milepost.weights.checksum import checksums
from milepost.weights.cuda_ipc import map_gpu_memory
from milepost.weights.disk import map_file
from milepost.weights.layout import read_stamp
from milepost.weights.parcel import Address, Entry, FileAddress, GpuAddress, MemoryAddress, Parcel
from milepost.weights.protocol import TransportError
from milepost.weights.shared_memory import map_shared_memory


class Receiver:
    def __init__(self) -> None:
        # Memory is reused by the next version, so it stays mapped. A mapped file would hold its disk space.
        self._map_shared_memory = lru_cache(maxsize=1)(map_shared_memory)
        self._map_gpu_memory = lru_cache(maxsize=1)(map_gpu_memory)

    def receive(self, parcel: Parcel) -> list[tuple[str, Tensor]]:
        """Blocks, on any thread, until every tensor is verified.

        They are views of the sender's buffer: never write to them, and copy them before it publishes again.
        """
        label = f"version {parcel.version} of the weights, sent by {parcel.transport},"
        try:
            buffer = self._map(parcel.address)
        except (OSError, ValueError) as error:
            raise TransportError(f"{label} was removed or cannot be opened: {error}") from error
        for entry in parcel.manifest:
            if entry.end > len(buffer):
                raise TransportError(
                    f"{label} is truncated: {entry.name} ends at byte {entry.end:,} of {len(buffer):,}"
                )
        weights = [(entry.name, _view(buffer, entry)) for entry in parcel.manifest]
        found = checksums(weights)
        # Read after the tensors, so that it also shows a publish that began in the meantime.
        if read_stamp(buffer) != parcel.stamp:
            raise TransportError(f"{label} was overwritten or removed")
        for entry in parcel.manifest:
            if found[entry.name] != entry.checksum:
                raise TransportError(f"{label} is corrupt: {entry.name} does not match its checksum")
        return weights

    def _map(self, address: Address) -> Tensor:
        match address:
            case MemoryAddress():
                return self._map_shared_memory(address)
            case GpuAddress():
                return self._map_gpu_memory(address)
            case FileAddress():
                return map_file(address)


def _view(buffer: Tensor, entry: Entry) -> Tensor:
    return buffer[entry.offset : entry.end].view(entry.torch_dtype).view(entry.shape)
