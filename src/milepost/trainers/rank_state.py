"""One rank's process. The driver calls the same method on all ranks at once."""

import signal
import warnings
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import TCPStore

from milepost import hardware
from milepost.config import ModelConfig, TrainConfig
from milepost.models.quantisation.plan import Quantisation
from milepost.runtime.calls import serve_calls
from milepost.runtime.messages import remote
from milepost.runtime.workers import Place
from milepost.trainers.backend import PartitionState
from milepost.trainers.pausing import Pause
from milepost.trainers.protocol import Update
from milepost.trainers.snapshots import MODEL, RankSnapshot, SavedState
from milepost.weights import Sender
from milepost.weights.groups import open_store
from milepost.weights.packed import DealtPackedWeights
from milepost.weights.shards import Spec

P = TypeVar("P", bound=PartitionState)
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
"""For ranks that wait for each other though all answer their health checks."""


class RankState(Generic[P]):
    """`join` comes first, and then a subclass's call that loads a partition and has it held."""

    def __init__(self) -> None:
        self._snapshots: dict[int, RankSnapshot] = {}
        self._packed: DealtPackedWeights | None = None

    def serve(self, listener_fd: int) -> None:
        # A scheduler signals all of a job's processes, and the driver still needs its ranks in order to save.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # PyTorch 2.11 has these under their old names alone.
        warnings.filterwarnings("ignore", ".*(all_gather_into_tensor|reduce_scatter_tensor)")
        serve_calls(listener_fd, self)

    @remote
    def open_store(self, address: str) -> int:
        """On rank 0. Returns the port at which the others find it."""
        self._store = open_store(address, _COLLECTIVE_TIMEOUT.total_seconds())
        return self._store.port

    @remote
    def join(self, model: ModelConfig, rank: int, places: list[Place], port: int) -> None:
        self._rank, self._place = rank, places[rank]
        self._neighbours = places.count(self._place)
        self._device = hardware.choose_device(model)
        hardware.make_current(self._device)
        has_own_gpus = self._device.type == "cuda" and len(set(places)) == len(places)
        dist.init_process_group(
            "nccl" if has_own_gpus else "gloo",
            store=TCPStore(places[0].address, port, timeout=_COLLECTIVE_TIMEOUT),
            rank=rank,
            world_size=len(places),
            timeout=_COLLECTIVE_TIMEOUT,
        )

    @remote
    def step(self, denominator: float) -> Update:
        self._drop_copies()
        return self._own.step(denominator)

    @remote
    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    @remote
    def lent_bytes(self) -> int:
        return self._pause.nbytes

    @remote
    def sleep(self) -> None:
        self._own.drop_shards()
        self._pause.sleep()

    @remote
    def wake(self) -> None:
        self._pause.wake()

    @remote
    def send(self, work: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # Work that needs no weights, such as closing a transport, may come while they are away.
        if self._keeps_weights or not self._pause.is_away:
            self._own.prepare_shards()
            if self._packed:
                self._packed.refresh()
        return work(self._sender, *arguments, **keywords)

    @remote
    def take_snapshot(self, number: int, whole_state: bool, copy: bool) -> int:
        """Returns the bytes of all ranks' files together."""
        self._pause.check_awake()
        parts = self._own.state() if whole_state else {MODEL: self._own.weights}
        snapshot = RankSnapshot(parts, self._untrained, copy, self._rank, self._config.ranks)
        self._snapshots[number] = snapshot
        return snapshot.nbytes

    @remote
    def write_snapshot(self, number: int, folder: Path) -> dict[Path, str] | str:
        """The files' hashes, or what went wrong. A full disk is no reason to lose the ranks."""
        try:
            return self._snapshots.pop(number).write(folder)
        except OSError as error:
            return str(error)

    @remote
    def drop_snapshot(self, number: int) -> None:
        self._snapshots.pop(number, None)

    @remote
    def restore(self, saved: SavedState) -> None:
        self._drop_copies()
        self._own.restore(saved.read(), saved.position.updates)

    def _hold(
        self,
        own: P,
        config: TrainConfig,
        keeps_weights: bool,
        untrained: Mapping[str, Tensor] | None = None,
        packing: Quantisation | None = None,
    ) -> list[Spec]:
        """Returns the specs of what it will send."""
        self._own, self._config, self._keeps_weights = own, config, keeps_weights
        self._untrained, self._pause = untrained or {}, Pause(own.optimizer, own.lendable, config)
        if packing:
            in_replica = config.ranks // config.replicas
            self._packed = DealtPackedWeights(own.weights, packing, self._rank % in_replica, in_replica)
        self._sender = Sender(self._packed or own.weights, self._rank, self._place.address)
        return list(self._sender.weights.specs)

    def _drop_copies(self) -> None:
        """Of the weights, in the forms that were sent."""
        self._own.drop_shards()
        if self._packed:
            self._packed.forget()
