"""AdamW over state that passes through the device a bucket at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from milepost.config import TrainConfig
from milepost.errors import RunError
from milepost.hardware import DTYPES
from milepost.trainers.columns import Resident
from milepost.trainers.optimizer import Optimizer, Tensors
from milepost.trainers.streaming.buckets import Bucket, Buckets
from milepost.trainers.streaming.footprint import stores_masters
from milepost.trainers.streaming.ring import Ring
from milepost.trainers.streaming.rounding import Rounding
from milepost.trainers.streaming.stores import MemoryStore, Store, open_store


class StreamedOptimizer(Optimizer):
    """With fp32 moments, it gives a `ResidentOptimizer`'s bits."""

    def __init__(
        self,
        masters: list[Tensor],
        config: TrainConfig,
        steps: int,
        shards: ProcessGroup | None = None,
        casts: Sequence[Tensor] = (),
        sums: list[Tensor] | None = None,
    ) -> None:
        """`casts` are the model's parameters, unless those are the masters themselves.

        If the masters then move to a store, it keeps `casts` up to date, and reuses the tensors in `masters`.
        """
        self._device = device = masters[0].device
        self._buckets = buckets = Buckets([master.shape for master in masters])
        self._casts = casts if stores_masters(config, bool(casts)) else ()
        dtypes = [DTYPES[config.optimizer_moments]] * 2 + [torch.float32] * bool(self._casts)
        place = config.optimizer_state, config.scratch_dir
        stores = [open_store(buckets, dtype, device, *place) for dtype in dtypes]
        self._columns = [_Stored(store, buckets) for store in stores]
        self._ring = Ring(stores, buckets, device)
        self._rounding = Rounding(buckets.size, device) if config.optimizer_moments == "bf16" else None

        self.means, self.squares, *stored = self._columns
        self.masters = stored[0] if stored else Resident(masters)
        if stored:
            for part, master, cast in zip(buckets.tensors, masters, casts, strict=True):
                assert not master.is_set_to(cast), "the model would lose this weight below"
                self.masters.write(part, master)
            stored[0].store.flush()
        # The device may have no room for the masters and the gradient sums at once, even for a moment.
        if stored:
            gradients = [master.zero_() for master in masters]
        else:
            gradients = sums or [torch.zeros_like(master) for master in masters]
        super().__init__(gradients, config, steps, shards)

    def moments_on_device(self) -> list[Tensor]:
        stores = [column.store for column in self._columns] * (self._config.optimizer_state == "device")
        return [piece for store in stores if isinstance(store, MemoryStore) for piece in store.pieces]

    def resume(self, updates: int) -> None:
        super().resume(updates)
        for column in self._columns:
            column.store.flush()
        if isinstance(self.masters, _Stored):
            for part, cast in zip(self.masters.tensors, self._casts, strict=True):
                self.masters.store.read(_place(part), cast.detach().view(-1))

    def _update(self, lr: float) -> None:
        with _changing(self._columns):
            self._ring.walk(partial(self._update_bucket, lr))

    def _update_bucket(self, lr: float, bucket: Bucket, values: list[Tensor]) -> None:
        pieces, moments, rounding = bucket.pieces, values[:2], self._rounding
        masters = [values[2][p.in_bucket] if self._casts else p.of(self.masters.tensors) for p in pieces]
        counts = torch.full([len(pieces)], self.updates, dtype=torch.float32, device=self._device)
        wide = rounding.widened(moments, bucket.start, self.updates) if rounding else nullcontext(moments)
        with wide as (means, squares):
            tensors = Tensors(
                masters,
                [piece.of(self.gradients) for piece in pieces],
                [means[piece.in_bucket] for piece in pieces],
                [squares[piece.in_bucket] for piece in pieces],
                list(counts),
            )
            self._adamw(tensors, [self.gradients[piece.tensor].ndim > 1 for piece in pieces], lr)
        if self._casts:
            torch._foreach_copy_([piece.of(self._casts) for piece in pieces], masters)


class _Stored:
    """A `Column` in a store."""

    def __init__(self, store: Store, buckets: Buckets) -> None:
        self.store, self.tensors = store, buckets.tensors
        self.is_torn = False

    def read(self, part: Tensor) -> Tensor:
        self.check_whole()
        values = torch.empty(part.shape, dtype=torch.float32)
        self.store.read(_place(part), values.view(-1))
        return values

    def write(self, part: Tensor, values: Tensor) -> None:
        self.store.write(_place(part), values.flatten())

    def check_whole(self) -> None:
        if self.is_torn:
            raise RunError(
                "An update stopped half way, so the optimizer's state can be neither used nor saved. "
                "Start again to resume from the last checkpoint."
            )


@contextmanager
def _changing(columns: Sequence[_Stored]) -> Iterator[None]:
    """A user's own loop may catch an update's error, and must not then go on with half of that update."""
    for column in columns:
        column.check_whole()
        column.is_torn = True
    yield
    for column in columns:
        column.is_torn = False


def _place(part: Tensor) -> int:
    assert part.is_meta
    assert part.is_contiguous()
    return int(part.storage_offset())
