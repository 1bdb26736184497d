"""One rank's shards of the model, and its passes."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import chain

import torch
import torch.distributed as dist

from milepost.kernels import select_kernels
from milepost.models import Architecture, Pretrained, Wanted
from milepost.trainers.backend import Pass, RankSettings
from milepost.trainers.dithering import dither
from milepost.trainers.fsdp.mesh import make_mesh
from milepost.trainers.fsdp.model import ShardedModel
from milepost.trainers.held import frozen_dtype
from milepost.trainers.memory import PassCost, pass_cost
from milepost.trainers.placement import make_optimizer
from milepost.trainers.protocol import Loss, Update
from milepost.trainers.scoring import Scored, Tally, upload_inputs
from milepost.trainers.snapshots import MEANS, MODEL, SQUARES, TrainerState
from milepost.weights.shards import GatheredWeights


class FsdpPartition:
    description = None

    def __init__(
        self, settings: RankSettings, pretrained: Pretrained, shape: Architecture, device: torch.device
    ) -> None:
        # Nothing changes a layer's result in place.
        warnings.filterwarnings("ignore", ".*returned a view tensor")
        self._settings, self._device, self._mesh = settings, device, make_mesh(settings.train)
        if self._mesh.replicas is not None:  # NCCL takes its buffers at first use, before any budget.
            dist.all_reduce(torch.zeros(1, device=device), group=self._mesh.replicas)
        kernels = select_kernels(device, exact=settings.model.exact_logprobs)

        def load_model(stored_as: torch.dtype) -> ShardedModel:
            frozen_as = frozen_dtype(shape, settings.train, settings.dtype)
            hollow = pretrained.build(shape, kernels, settings.dtype, device, False, frozen_as)
            added, model = list(hollow.starting_additions()), ShardedModel(hollow, self._mesh, stored_as)
            with pretrained.reading_weights():
                model.load(chain(pretrained.weights(), added))
            return model

        self._model = load_model(torch.float32)
        dither(self._model.weights(as_stored=True).shards(), shape, settings.dtype)
        self.lendable = self._model.shards * (not settings.keeps_weights)
        self._reference = self._model if shape.adapter else None
        if settings.keep_reference and not self._reference:
            self._reference = load_model(settings.dtype)
            self.lendable += self._reference.shards
        self.optimizer = make_optimizer(self._model.shards, settings.train, settings.steps, self._mesh.shards)
        self._model.sum_gradients_into(self.optimizer.gradients)
        self.weights = self._model.weights(as_stored=False)
        self.starting_names = list(self._model.whole.named_rows)

    def prepare_passes(self) -> PassCost:
        model = self._model.whole
        model.load_towers()
        return pass_cost(model.architecture, self._settings.train, model.dtype, self._device, sharded=True)

    def forward(self, passes: Sequence[Pass], reference: bool, top_k: int) -> Scored:
        model, tally = self._reference if reference else self._model, Tally(self._device)
        assert model
        with torch.no_grad(), model.whole.without_adapter() if reference else nullcontext():
            for batch, inputs, _ in passes:
                wanted = Wanted(inputs.get("ids"), top_k).on(self._device)
                tally.add(model.scorer(batch, False, not reference, wanted))
        model.reshard()
        return tally.result()

    def forward_backward(self, passes: Sequence[Pass], loss: Loss, has_gradient: bool) -> Scored:
        tally = Tally(self._device)
        for batch, inputs, recompute in passes:
            own = upload_inputs(inputs, self._device)
            with torch.set_grad_enabled(has_gradient):
                passed = self._model.scorer(batch, recompute and has_gradient, True, Wanted(own.get("ids")))
                tally.backward(passed, loss, own)
        if not has_gradient:
            self._model.reshard()
        return tally.result()

    def step(self, denominator: float) -> Update:
        # Once an update and in place, where FSDP's own way does it once a pass or holds a second sum.
        if (replicas := self._mesh.replicas) is not None:
            sums = [dist.all_reduce(g, group=replicas, async_op=True) for g in self.optimizer.gradients]
            for work in sums:
                work.wait()
        return self.optimizer.step(denominator)

    def prepare_shards(self) -> None:
        """They are rows as they lie."""

    def drop_shards(self) -> None:
        """Nothing was made."""

    def state(self) -> Mapping[str, GatheredWeights]:
        return {
            MODEL: self._model.weights(as_stored=True),
            MEANS: self._model.named(self.optimizer.means),
            SQUARES: self._model.named(self.optimizer.squares),
        }

    def restore(self, state: TrainerState, updates: int) -> None:
        for tensors, column in zip(state, self.optimizer.columns, strict=True):
            self._model.named(column).load(tensors.items())
        self.optimizer.resume(updates)
