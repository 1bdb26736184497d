"""One rank's process. The driver calls the same method on all ranks at once."""

import dataclasses
import signal
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from milepost import hardware
from milepost.models import Pretrained
from milepost.models.lora.targets import adapted
from milepost.models.quantisation.selection import quantised
from milepost.runtime.calls import serve_calls
from milepost.runtime.messages import remote
from milepost.runtime.workers import Place
from milepost.trainers.backend import Pass, RankSettings
from milepost.trainers.backends import backend_of
from milepost.trainers.memory import Budget
from milepost.trainers.pausing import Pause
from milepost.trainers.protocol import Loss, Update
from milepost.trainers.scoring import Scored
from milepost.trainers.snapshots import MODEL, RankSnapshot, SavedState
from milepost.weights import Sender
from milepost.weights.checksum import fp32_checksums
from milepost.weights.groups import open_store
from milepost.weights.packed import DealtPackedWeights
from milepost.weights.shards import Spec

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
"""For ranks that wait for each other though all answer their health checks."""


def serve_rank(listener_fd: int, _: str) -> None:
    # A scheduler signals all of a job's processes, and the driver still needs its ranks in order to save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # PyTorch 2.11 has these under their old names alone.
    warnings.filterwarnings("ignore", ".*(all_gather_into_tensor|reduce_scatter_tensor)")
    serve_calls(listener_fd, Rank())


class Rank:
    """`join` and `load` come before all else."""

    def __init__(self) -> None:
        self._snapshots: dict[int, RankSnapshot] = {}
        self._packed: DealtPackedWeights | None = None

    @remote
    def open_store(self, address: str) -> int:
        """On rank 0. Returns the port at which the others find it."""
        self._store = open_store(address, _COLLECTIVE_TIMEOUT.total_seconds())
        return self._store.port

    @remote
    def join(self, settings: RankSettings, rank: int, places: list[Place], port: int) -> None:
        self._settings, self._rank, self._place = settings, rank, places[rank]
        self._neighbours = places.count(self._place)
        self._device = hardware.choose_device(settings.model)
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
    def load(self) -> tuple[list[Spec], dict[str, int]]:
        """Returns the weights' specs, and checksums of this rank's share of the starting ones."""
        settings, pretrained = self._settings, Pretrained.of(self._settings.model)
        shape = dataclasses.replace(pretrained.architecture, context_tokens=settings.context_tokens)
        shape = adapted(pretrained, shape, settings.lora, settings.seed)
        shape = quantised(pretrained, shape, settings.model, settings.rollout_precision)
        shape = dataclasses.replace(shape, is_critic=settings.is_critic)
        self._own = backend_of(settings.train).partition(settings, pretrained, shape, self._device)
        self._untrained = {} if shape.adapter or shape.is_critic else pretrained.untrained
        self._pause = Pause(self._own.optimizer, self._own.lendable, settings.train)
        weights, ranks = self._own.weights, settings.train.ranks
        if shape.packing:
            in_replica = ranks // settings.train.replicas
            self._packed = DealtPackedWeights(weights, shape.packing, self._rank % in_replica, in_replica)
        self._sender = Sender(self._packed or weights, self._rank, self._place.address)

        others = {
            name for number, name in enumerate(self._own.starting_names) if number % ranks != self._rank
        }
        return list(self._sender.weights.specs), fp32_checksums(pretrained.weights(others), self._device)

    @remote
    def describe(self) -> str | None:
        return self._own.description

    @remote
    def plan_budget(self) -> Budget:
        cost = self._own.prepare_passes()
        free = hardware.free_bytes(self._device) // self._neighbours - self._settings.reserved_bytes
        return cost.budget(self._settings.train, free)

    @remote
    def forward(self, passes: list[Pass], reference: bool, top_k: int) -> Scored:
        return self._own.forward(passes, reference, top_k)

    @remote
    def forward_backward(self, passes: list[Pass], loss: Loss, has_gradient: bool) -> Scored:
        self._drop_copies()  # Its memory is the micro-batches'.
        return self._own.forward_backward(passes, loss, has_gradient)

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
        if self._settings.keeps_weights or not self._pause.is_away:
            self._own.prepare_shards()
            if self._packed:
                self._packed.refresh()
        return work(self._sender, *arguments, **keywords)

    @remote
    def take_snapshot(self, number: int, whole_state: bool, copy: bool) -> int:
        """Returns the bytes of all ranks' files together."""
        self._pause.check_awake()
        parts = self._own.state() if whole_state else {MODEL: self._own.weights}
        snapshot = RankSnapshot(parts, self._untrained, copy, self._rank, self._settings.train.ranks)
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

    def _drop_copies(self) -> None:
        """Of the weights, in the forms that were sent."""
        self._own.drop_shards()
        if self._packed:
            self._packed.forget()
