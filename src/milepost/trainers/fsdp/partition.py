"""One rank's shards of a language model, and its passes."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import chain

import torch

from milepost.kernels import select_kernels
from milepost.models import Architecture, Model, Pretrained, Wanted
from milepost.trainers.backend import Pass, RankSettings
from milepost.trainers.dithering import dither
from milepost.trainers.fsdp.mesh import Mesh
from milepost.trainers.fsdp.model import ShardedModel
from milepost.trainers.fsdp.state import FsdpState
from milepost.trainers.held import frozen_dtype
from milepost.trainers.memory import PassCost, pass_cost
from milepost.trainers.packing import IDLE
from milepost.trainers.protocol import Loss
from milepost.trainers.scoring import Scored, Scorer, Tally, upload_inputs


class FsdpPartition(FsdpState[Model, Scorer]):
    description = None

    def __init__(
        self, settings: RankSettings, pretrained: Pretrained, shape: Architecture, device: torch.device
    ) -> None:
        self._settings, train = settings, settings.train
        kernels = select_kernels(device, exact=settings.model.exact_logprobs)

        def load(mesh: Mesh, stored_as: torch.dtype) -> ShardedModel[Model, Scorer]:
            frozen_as = frozen_dtype(shape, train, settings.dtype)
            hollow = pretrained.build(shape, kernels, settings.dtype, device, False, frozen_as)
            added, scorer = list(hollow.starting_additions()), Scorer(hollow, mesh.split)
            model = ShardedModel(hollow, scorer, mesh, stored_as, lambda: scorer(IDLE, False))
            with pretrained.reading_weights():
                model.load(chain(pretrained.weights(), added))
            return model

        super().__init__(load, train, settings.steps, device, settings.keep_reference, settings.keeps_weights)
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
                tally.add(model.root(batch, False, not reference, wanted))
        model.reshard()
        return tally.result()

    def forward_backward(self, passes: Sequence[Pass], loss: Loss, has_gradient: bool) -> Scored:
        tally = Tally(self._device)
        for batch, inputs, recompute in passes:
            own = upload_inputs(inputs, self._device)
            with torch.set_grad_enabled(has_gradient):
                passed = self._model.root(batch, recompute and has_gradient, True, Wanted(own.get("ids")))
                tally.backward(passed, loss, own)
        if not has_gradient:
            self._model.reshard()
        return tally.result()

    def _adjust_masters(self) -> None:
        model = self._model.whole
        dither(self._model.weights(as_stored=True).shards(), model.architecture, model.dtype)
