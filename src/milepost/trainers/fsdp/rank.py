"""One rank's process. The driver calls the same method on all ranks at once."""

import dataclasses
import signal
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import TCPStore

from milepost import hardware
from milepost.config import LoraConfig, ModelConfig, TrainConfig
from milepost.kernels import select_kernels
from milepost.models import Pretrained, Wanted
from milepost.models.lora.targets import adapted
from milepost.models.quantisation.selection import quantised
from milepost.runtime.calls import serve_calls
from milepost.runtime.messages import remote
from milepost.runtime.workers import Place
from milepost.trainers.dithering import dither
from milepost.trainers.fsdp.mesh import make_mesh
from milepost.trainers.fsdp.model import ShardedModel
from milepost.trainers.fsdp.weights import ShardedWeights
from milepost.trainers.memory import Budget, frozen_dtype, plan_budget
from milepost.trainers.packing import MicroBatch
from milepost.trainers.pausing import Pause
from milepost.trainers.placement import make_optimizer
from milepost.trainers.protocol import Loss, Update
from milepost.trainers.scoring import Scored, Tally, upload_inputs
from milepost.trainers.snapshots import MEANS, MODEL, SQUARES, RankSnapshot, SavedState
from milepost.weights import Sender
from milepost.weights.checksum import fp32_checksums
from milepost.weights.groups import open_store
from milepost.weights.packed import DealtPackedWeights
from milepost.weights.shards import Spec

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
"""For ranks that wait for each other though all answer their health checks."""


class RankSettings(NamedTuple):
    model: ModelConfig
    train: TrainConfig
    steps: int
    context_tokens: int
    dtype: torch.dtype
    keep_reference: bool
    reserved_bytes: int
    """They will still look free when micro-batches are sized, but are a transport's."""
    lora: LoraConfig | None = None
    seed: int = 0
    is_critic: bool = False
    rollout_precision: str | None = None
    keeps_weights: bool = False
    """In its sleep, since an engine may ask for them then."""


class Pass(NamedTuple):
    batch: MicroBatch
    inputs: dict[str, Tensor]
    recompute: bool


def serve_rank(listener_fd: int, _: str) -> None:
    # A scheduler signals all of a job's processes, and the driver still needs its ranks in order to save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Nothing changes a layer's result in place, and PyTorch 2.11 has the gather under its old name alone.
    warnings.filterwarnings("ignore", ".*(returned a view tensor|all_gather_into_tensor)")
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
        self._mesh = make_mesh(settings.train)
        if self._mesh.replicas is not None:  # NCCL takes its buffers at first use, before any budget.
            dist.all_reduce(torch.zeros(1, device=self._device), group=self._mesh.replicas)

    @remote
    def load(self) -> tuple[list[Spec], dict[str, int]]:
        """Returns the weights' specs, and checksums of this rank's share of the starting ones."""
        settings, pretrained = self._settings, Pretrained.of(self._settings.model)
        shape = dataclasses.replace(pretrained.architecture, context_tokens=settings.context_tokens)
        shape = adapted(pretrained, shape, settings.lora, settings.seed)
        shape = quantised(pretrained, shape, settings.model, settings.rollout_precision)
        shape = dataclasses.replace(shape, is_critic=settings.is_critic)
        kernels = select_kernels(self._device, exact=settings.model.exact_logprobs)

        def load_model(stored_as: torch.dtype) -> ShardedModel:
            frozen_as = frozen_dtype(shape, settings.train, settings.dtype)
            hollow = pretrained.build(shape, kernels, settings.dtype, self._device, False, frozen_as)
            added, model = list(hollow.starting_additions()), ShardedModel(hollow, self._mesh, stored_as)
            with pretrained.reading_weights():
                model.load(chain(pretrained.weights(), added))
            return model

        self._model, self._untrained = (
            load_model(torch.float32),
            {} if shape.adapter or shape.is_critic else pretrained.untrained,
        )
        dither(self._model.weights(as_stored=True).shards(), shape, settings.dtype)
        self._reference = self._model if shape.adapter else None
        if settings.keep_reference and not self._reference:
            self._reference = load_model(settings.dtype)
        self._optimizer = make_optimizer(
            self._model.shards, settings.train, settings.steps, self._mesh.shards
        )
        self._model.sum_gradients_into(self._optimizer.gradients)
        weights = self._model.shards * (not settings.keeps_weights)
        if self._reference and self._reference is not self._model:
            weights += self._reference.shards
        self._pause = Pause(self._optimizer, weights, settings.train)
        self._weights, shards = self._model.weights(as_stored=False), self._mesh.shards
        if shape.packing:
            self._packed = DealtPackedWeights(self._weights, shape.packing, shards.rank(), shards.size())
        self._sender = Sender(self._packed or self._weights, self._rank, self._place.address)

        share = islice(pretrained.weights(), self._rank, None, settings.train.ranks)
        return list(self._sender.weights.specs), fp32_checksums(share, self._device)

    @remote
    def plan_budget(self) -> Budget:
        self._model.whole.load_towers()
        free = hardware.free_bytes(self._device) // self._neighbours - self._settings.reserved_bytes
        return plan_budget(self._model.whole, self._settings.train, free, sharded=True)

    @remote
    def forward(self, passes: list[Pass], reference: bool, top_k: int) -> Scored:
        model, tally = self._reference if reference else self._model, Tally(self._device)
        assert model
        with torch.no_grad(), model.whole.without_adapter() if reference else nullcontext():
            for batch, inputs, _ in passes:
                tally.add(
                    model.scorer(
                        batch, False, not reference, Wanted(inputs.get("ids"), top_k).on(self._device)
                    )
                )
        model.reshard()
        return tally.result()

    @remote
    def forward_backward(self, passes: list[Pass], loss: Loss, has_gradient: bool) -> Scored:
        self._drop_packed()  # Its memory is the micro-batches'.
        tally = Tally(self._device)
        for batch, inputs, recompute in passes:
            own = upload_inputs(inputs, self._device)
            with torch.set_grad_enabled(has_gradient):
                passed = self._model.scorer(batch, recompute and has_gradient, True, Wanted(own.get("ids")))
                tally.backward(passed, loss, own)
        if not has_gradient:
            self._model.reshard()
        return tally.result()

    @remote
    def step(self, denominator: float) -> Update:
        # Once an update and in place, where FSDP's own way does it once a pass or holds a second sum.
        if (replicas := self._mesh.replicas) is not None:
            sums = [dist.all_reduce(g, group=replicas, async_op=True) for g in self._optimizer.gradients]
            for work in sums:
                work.wait()
        self._drop_packed()
        return self._optimizer.step(denominator)

    @remote
    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    @remote
    def lent_bytes(self) -> int:
        return self._pause.nbytes

    @remote
    def sleep(self) -> None:
        self._pause.sleep()

    @remote
    def wake(self) -> None:
        self._pause.wake()

    @remote
    def send(self, work: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self._packed:
            self._packed.refresh()
        return work(self._sender, *arguments, **keywords)

    @remote
    def take_snapshot(self, number: int, whole_state: bool, copy: bool) -> int:
        """Returns the bytes of all ranks' files together."""
        self._pause.check_awake()
        parts = (
            self._state() | {MODEL: self._model.weights(as_stored=True)}
            if whole_state
            else {MODEL: self._weights}
        )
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
        self._drop_packed()
        for tensors, target in zip(saved.read(), self._state().values(), strict=True):
            target.load(tensors.items())
        self._optimizer.resume(saved.position.updates)

    def _drop_packed(self) -> None:
        if self._packed:
            self._packed.forget()

    def _state(self) -> dict[str, ShardedWeights]:
        optimizer = self._optimizer
        parts = {MODEL: optimizer.masters, MEANS: optimizer.means, SQUARES: optimizer.squares}
        return {part: self._model.named(column) for part, column in parts.items()}
