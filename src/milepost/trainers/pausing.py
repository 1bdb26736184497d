"""A trainer's device memory, lent to the engines between two steps."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage

from milepost.config import TrainConfig
from milepost.errors import RunError
from milepost.trainers.optimizer import Optimizer
from milepost.trainers.streaming.buckets import Buckets
from milepost.trainers.streaming.stores import open_store


class Pause:
    """It empties the tensors' storage and fills it again, so every view of them outlasts it."""

    def __init__(self, optimizer: Optimizer, weights: Sequence[Tensor], config: TrainConfig) -> None:
        """Gradient sums need no copy. Moments and `weights` go to `paused_state`, whose room is taken now."""
        state = [*optimizer.moments_on_device(), *weights] if config.paused_state != "device" else []
        self._zeros, self._state = _sized(optimizer.gradients), _sized(state)
        self.nbytes, self._is_asleep = sum(size for _, size in self._zeros + self._state), False
        if self._state:
            self._places = Buckets([torch.Size([size]) for _, size in self._state])
            self._store = open_store(
                self._places,
                torch.uint8,
                optimizer.gradients[0].device,
                config.paused_state,
                config.scratch_dir,
            )

    @property
    def is_away(self) -> bool:
        """Whether the moments and `weights` have left the device."""
        return self._is_asleep and bool(self._state)

    def sleep(self) -> None:
        if not self._is_asleep:
            for start, values in self._as_bytes():
                self._store.write(start, values)
            if self._state:
                self._store.flush()
            self._is_asleep = True
        for storage, _ in self._zeros + self._state:
            if storage.resizable():  # On a CPU, none is once NumPy has seen it.
                storage.resize_(0)
        torch.cuda.empty_cache()

    def wake(self) -> None:
        if not self._is_asleep:
            return
        for storage, size in self._zeros + self._state:
            if storage.nbytes() < size:
                storage.resize_(size)
        for storage, _ in self._zeros:
            _bytes_of(storage).zero_()
        for start, values in self._as_bytes():
            self._store.read(start, values)
        self._is_asleep = False

    def check_awake(self) -> None:
        """Reading an empty storage would end the process."""
        if self._is_asleep:
            raise RunError("The trainer's state has not come back from its pause.")

    def _as_bytes(self) -> Iterable[tuple[int, Tensor]]:
        for number, (storage, _) in enumerate(self._state):
            yield int(self._places.tensors[number].storage_offset()), _bytes_of(storage)


def _sized(tensors: Sequence[Tensor]) -> list[tuple[UntypedStorage, int]]:
    storages = {storage.data_ptr(): storage for storage in (tensor.untyped_storage() for tensor in tensors)}
    return [(storage, storage.nbytes()) for storage in storages.values() if storage.nbytes()]


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
