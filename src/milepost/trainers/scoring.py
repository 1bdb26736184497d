"""One pass of a micro-batch through the model, on one rank."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from milepost.hardware import upload, wait_for_stream
from milepost.models import (
    NOTHING_MORE,
    Architecture,
    Decoder,
    Distributions,
    Model,
    TokenScores,
    Wanted,
    score_tokens,
)
from milepost.models.general.layouts import over_segments
from milepost.models.general.model import GeneralModel
from milepost.models.model import Route, as_preferred
from milepost.trace import Ints, Trace
from milepost.trainers.packing import MicroBatch
from milepost.trainers.protocol import Loss
from milepost.trainers.routing import Routing, RoutingCounts, total_of
from milepost.trainers.sequence import ALONE, SequenceSplit


class Passed(NamedTuple):
    scores: TokenScores
    routing: RoutingCounts | None


class OwnRows:
    """One rank's part of a micro-batch, on its device. The targets must be those that its rows predict."""

    def __init__(
        self, batch: MicroBatch, split: SequenceSplit, shape: Architecture, device: torch.device, replay: bool
    ) -> None:
        rows = split.own_rows(len(batch.tokens))
        arrays = (
            batch.tokens[rows],
            batch.segments.positions()[rows],
            batch.target_rows - rows[0],
            batch.targets,
        )
        self.tokens, self.positions, self._target_rows, self.targets = (
            upload(array.astype(np.int64), device) for array in arrays
        )
        self.distributions = Distributions.of(batch.temperatures, batch.kept, device)
        replay &= not shape.is_critic  # Its routers are not the policy's.
        replayed = batch.routes[rows] if replay and batch.routes is not None else None
        self._routing = Routing(shape.mixture, replayed, device) if shape.mixture else None
        self.route: Route = self._routing or as_preferred
        self._real_rows = 0 if batch.is_idle else split.real_rows(len(batch.tokens))

    def before_targets(self, hidden: Tensor) -> Tensor:
        """A prompt's last row predicts every branch. `embedding` sums their gradients without atomics."""
        return F.embedding(self._target_rows, hidden)

    def routing(self) -> RoutingCounts | None:
        return self._routing.counts(self._real_rows) if self._routing else None


class Scorer(nn.Module):
    """The model with its head, as the one module whose call FSDP wraps."""

    def __init__(self, model: Model, split: SequenceSplit = ALONE, is_paced: bool = True) -> None:
        """If it `is_paced`, a pass waits for the last: a full queue of launches holds up an engine's too."""
        super().__init__()
        self.model, self._split, self._is_paced = model, split, is_paced

    def forward(
        self,
        batch: MicroBatch,
        recompute: bool,
        replay: bool = True,
        wanted: Wanted = NOTHING_MORE,
        keeps_logits: bool = False,
    ) -> Passed:
        model, split = self.model, self._split
        own = OwnRows(batch, split, model.architecture, model.device, replay)
        if isinstance(model, Decoder):
            attention = split.plan_attention(model.kernels, batch.segments, model.heads, model.device)
            if self._is_paced:
                wait_for_stream(model.device)
            hidden = model.forward(own.tokens, own.positions, attention, recompute, own.route)
        else:
            assert isinstance(model, GeneralModel)
            hidden = over_segments(model, own.tokens, batch.segments, recompute, own.route, batch.images)
        hidden = own.before_targets(hidden)
        scores = score_tokens(model, hidden, own.targets, own.distributions, wanted, keeps_logits)
        return Passed(scores, own.routing())


class Scored(NamedTuple):
    """On the CPU, for the targets of some micro-batches in turn."""

    scores: TokenScores
    sums: dict[str, float]
    routing: RoutingCounts | None


class Tally:
    """Collects the results of passes on their device, so that only the last has to be waited for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._scores = [TokenScores(*torch.empty(2, 0, device=device))]
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._routing: RoutingCounts | None = None

    def add(self, passed: Passed) -> None:
        self._scores.append(passed.scores.each(Tensor.detach))
        self.count(passed.routing)

    def count(self, routing: RoutingCounts | None) -> None:
        self._routing = total_of([self._routing, routing])

    def add_loss(self, passed: Passed, loss: Loss, inputs: Mapping[str, Tensor]) -> Tensor:
        terms = loss(passed.scores, inputs)
        self.add(passed)
        for name, term in terms.items():
            self._sums[name].append(term.detach().double())
        return terms["loss"]

    def backward(self, passed: Passed, loss: Loss, inputs: Mapping[str, Tensor]) -> None:
        total = self.add_loss(passed, loss, inputs)
        if torch.is_grad_enabled():
            total.backward()

    def result(self) -> Scored:
        scores = TokenScores.joined(self._scores)
        sums = {name: torch.stack(parts).sum() for name, parts in self._sums.items()}
        wait_for_stream(self._device)
        return Scored(
            scores.each(Tensor.cpu),
            {name: total.item() for name, total in sums.items()},
            self._routing and RoutingCounts(*(count.cpu() for count in self._routing)),
        )


@torch.no_grad()
def score_traces(
    model: Model, traces: Sequence[Trace], batches: Iterable[MicroBatch], wanted: Wanted, replay: bool
) -> TokenScores:
    tally, places = Tally(model.device), list[Ints]()
    for batch in batches:
        tally.add(
            Scorer(model)(batch, False, replay, wanted.of(torch.from_numpy(batch.places)).on(model.device))
        )
        places.append(batch.places)
    return in_trace_order([tally.result().scores], places, traces)


def upload_inputs(inputs: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: upload(column.numpy(), device) for name, column in inputs.items()}


def inputs_for(batch: MicroBatch, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: column[torch.from_numpy(batch.places)] for name, column in inputs.items()}


def in_trace_order(scores: list[TokenScores], places: list[Ints], traces: Sequence[Trace]) -> TokenScores:
    """`scores` and `places` hold the same targets in the same order, however each is divided."""
    index = torch.from_numpy(np.concatenate([np.empty(0, np.int64), *places]))
    assert len(index) == sum(trace.sampled_tokens for trace in traces)
    return TokenScores.joined(scores).each(
        lambda column: torch.empty_like(column).index_copy_(0, index, column)
    )
