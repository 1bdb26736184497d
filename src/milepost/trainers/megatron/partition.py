"""One rank's part of the model, its passes through Megatron Core's schedule, and its updates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import megatron.core
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from milepost.kernels import select_kernels
from milepost.models import Architecture, NamedWeights, Pretrained, Wanted
from milepost.models.architecture import DecoderArchitecture, ExpertNames
from milepost.trainers.backend import Pass, RankSettings
from milepost.trainers.columns import Column
from milepost.trainers.dithering import dither
from milepost.trainers.megatron.backend import stage_cost
from milepost.trainers.megatron.grid import make_grid
from milepost.trainers.megatron.layout import stages_of
from milepost.trainers.megatron.maker import Maker
from milepost.trainers.megatron.ownership import Ownership, gradient_of
from milepost.trainers.megatron.parts import Part
from milepost.trainers.megatron.stage import Stage
from milepost.trainers.megatron.weights import Holding, PublishedWeights, ScatteredWeights, fill
from milepost.trainers.memory import PassCost
from milepost.trainers.packing import IDLE
from milepost.trainers.placement import make_optimizer
from milepost.trainers.protocol import Loss, Update
from milepost.trainers.scoring import OwnRows, Passed, Scored, Tally, upload_inputs
from milepost.trainers.snapshots import MEANS, MODEL, SQUARES, TrainerState
from milepost.trainers.streaming.footprint import stores_masters
from milepost.weights.shards import GatheredWeights, Shard, Spec

_STACKED = ExpertNames(
    "mlp.gate.weight", *(f"mlp.experts.{own}_proj" for own in ("gate_up", "gate_up", "down"))
)
"""Of files that hold experts as transformers does in memory."""


class MegatronPartition:
    def __init__(
        self,
        settings: RankSettings,
        pretrained: Pretrained,
        engines_shape: Architecture,
        shape: DecoderArchitecture,
        device: torch.device,
    ) -> None:
        train, dtype = settings.train, settings.dtype
        kernels = select_kernels(device, exact=settings.model.exact_logprobs)
        hollow = pretrained.build(engines_shape, kernels, dtype, device, allocate=False)
        specs = [Spec.of(name, weight) for name, weight in hollow.named_weights().items()]
        self.starting_names = [spec.name for spec in specs]
        if shape.mixture and any(name.endswith(_STACKED.gate) for name in self.starting_names):
            shape = replace(shape, mixture=replace(shape.mixture, names=_STACKED))

        self._settings, self._device, self._grid = settings, device, make_grid(shape, train, dtype, device)
        layers = stages_of(shape, train.pipeline_ranks)[self._grid.stage]

        def make_stage() -> Stage:
            return Stage(Maker(shape, self._grid, kernels, device, train.freeze_experts), layers)

        self._stage, self._reference = make_stage(), make_stage() if settings.keep_reference else None
        self._ownership = Ownership(self._stage, self._grid)
        self._updated = self._ownership.updated()
        self._casts = [part.values for part in self._updated] * (dtype != torch.float32)
        sums = [part.of(gradient_of(part.tensor)) for part in self._updated]
        self._is_stored = stores_masters(train, bool(self._casts))
        if self._casts:  # On their way to a store, they borrow the room of the gradient sums.
            masters = sums if self._is_stored else [torch.empty_like(total) for total in sums]
        else:
            masters = [part.values for part in self._updated]
        self._read(pretrained, specs, list(hollow.starting_additions()), masters)
        self.optimizer = make_optimizer(masters, train, settings.steps, dist.group.WORLD, self._casts, sums)
        self._ownership.share_weights()

        sent = self._ownership.sent()
        self.weights = PublishedWeights(specs, _holdings(sent), device, self._grid.tensor)
        self._frozen = _holdings([part for part in sent if not part.tensor.requires_grad])
        self._trained_specs = self._find_trained(specs)
        self.lendable = _trained(self._stage) * (not settings.keeps_weights)
        self.lendable += masters * (bool(self._casts) and not self._is_stored)
        self.lendable += _trained(self._reference) if self._reference else []

    @property
    def description(self) -> str:
        stages = stages_of(self._stage.shape, self._settings.train.pipeline_ranks)
        text = f"Megatron Core {megatron.core.__version__} trains"
        text += " with Transformer Engine" * self._grid.uses_transformer_engine
        text += f", in stages of {' + '.join(str(len(own)) for own in stages)} layers" * (len(stages) > 1)
        return f"{text}. It does not round as the engines do, so watch logprob_gap."

    def prepare_passes(self) -> PassCost:
        self.forward(
            [Pass(IDLE, {}, False)], reference=False, top_k=0
        )  # NCCL takes its buffers at first use.
        settings = self._settings
        return stage_cost(self._stage.shape, settings.train, settings.dtype, self._device, self._grid.stage)

    def forward(self, passes: Sequence[Pass], reference: bool, top_k: int) -> Scored:
        stage = self._reference if reference else self._stage
        assert stage
        with torch.no_grad():
            return self._run(stage, passes, None, top_k)

    def forward_backward(self, passes: Sequence[Pass], loss: Loss, has_gradient: bool) -> Scored:
        with torch.set_grad_enabled(has_gradient):
            return self._run(self._stage, passes, loss, 0)

    def step(self, denominator: float) -> Update:
        self._ownership.sum_gradients()
        update = self.optimizer.step(denominator)
        self._publish_masters()
        return update

    def prepare_shards(self) -> None:
        self.weights.prepare_shards()

    def drop_shards(self) -> None:
        self.weights.forget()

    def state(self) -> Mapping[str, GatheredWeights]:
        trained = self._trained_specs
        masters, means, squares = map(self._holdings_in, self.optimizer.columns)
        with_frozen = [trained.get(spec.name, spec) for spec in self.weights.specs]
        return {
            MODEL: ScatteredWeights(with_frozen, masters + self._frozen, self._device),
            MEANS: ScatteredWeights(list(trained.values()), means, self._device),
            SQUARES: ScatteredWeights(list(trained.values()), squares, self._device),
        }

    def restore(self, state: TrainerState, updates: int) -> None:
        for tensors, column in zip(state, self.optimizer.columns, strict=True):
            fill(self._holdings_in(column), tensors.items(), self._trained_specs.values())
        self.optimizer.resume(updates)
        self._publish_masters()

    def _read(
        self, pretrained: Pretrained, specs: Sequence[Spec], added: NamedWeights, masters: Sequence[Tensor]
    ) -> None:
        """Of what is trained, a rank reads only what it updates. The other ranks send it the rest."""
        holdings = [Holding(part.box, master) for part, master in zip(self._updated, masters, strict=True)]
        holdings += _holdings([part for part in self._stage.parts if not part.tensor.requires_grad])
        holdings += _holdings(self._reference.parts if self._reference else [])
        unwanted = {spec.name for spec in specs} - {holding.box.name for holding in holdings}
        weights = chain(pretrained.weights(unwanted), (pair for pair in added if pair[0] not in unwanted))
        with pretrained.reading_weights():
            fill(holdings, self._dithered(weights), (spec for spec in specs if spec.name not in unwanted))
        if self._casts:
            torch._foreach_copy_(self._casts, list(masters))

    def _dithered(self, weights: NamedWeights) -> NamedWeights:
        shape = self._stage.shape
        for name, weight in weights:
            if shape.quantisation and shape.quantisation.in_training and name in shape.quantisation.unit_of:
                weight = weight.to(torch.float32, copy=True)
                dither([Shard(name, 0, weight)], shape, self._settings.dtype)
            yield name, weight

    def _find_trained(self, specs: Sequence[Spec]) -> dict[str, Spec]:
        """On any rank, as their masters are."""
        ours = {part.box.name for part in self._updated}
        is_trained = torch.tensor([int(spec.name in ours) for spec in specs], device=self._device)
        dist.all_reduce(is_trained, dist.ReduceOp.MAX)
        trained = (spec for spec, flag in zip(specs, is_trained.tolist(), strict=True) if flag)
        return {spec.name: spec.model_copy(update={"dtype": str(torch.float32)}) for spec in trained}

    def _holdings_in(self, column: Column) -> list[Holding]:
        pairs = zip(self._updated, column.tensors, strict=True)
        return [Holding(part.box, tensor, column) for part, tensor in pairs]

    def _publish_masters(self) -> None:
        """Whenever they have changed. Stored ones were cast into the model as they passed."""
        if self._casts and not self._is_stored:
            torch._foreach_copy_(self._casts, list(self.optimizer.masters.tensors))
        self._ownership.share_weights()

    def _run(self, stage: Stage, passes: Sequence[Pass], loss: Loss | None, top_k: int) -> Scored:
        tally, has_gradient = Tally(self._device), torch.is_grad_enabled()

        def run_next(waiting: Iterator[Pass], model: nn.Module) -> tuple[Tensor, Callable[[Tensor], object]]:
            batch, inputs, recompute = next(waiting)
            own = OwnRows(batch, self._grid.rows, stage.shape, self._device, replay=stage is self._stage)
            result = model(batch, own, recompute and has_gradient)
            if not stage.post_process:
                tally.count(own.routing())
                return result, _unchanged
            inputs = upload_inputs(inputs, self._device)
            passed = Passed(stage.score(result, own, Wanted(inputs.get("ids"), top_k)), own.routing())
            if loss:
                return tally.add_loss(passed, loss, inputs), _unchanged
            tally.add(passed)
            return result, _unchanged

        if passes:
            get_forward_backward_func()(
                forward_step_func=run_next,
                data_iterator=iter(passes),
                model=self._ownership.model if stage is self._stage else stage,
                num_microbatches=len(passes),
                seq_length=0,  # Each stage tells the next its shapes.
                micro_batch_size=1,
                forward_only=not has_gradient,
            )
        return tally.result()


def _unchanged(loss: Tensor) -> tuple[Tensor, int, None]:
    """As a schedule takes a loss: with a count of tokens and a report, neither of which we need."""
    return loss, 0, None


def _holdings(parts: Sequence[Part]) -> list[Holding]:
    return [Holding(part.box, part.values) for part in parts]


def _trained(stage: Stage) -> list[Tensor]:
    return [parameter.detach() for parameter in stage.parameters() if parameter.requires_grad]
