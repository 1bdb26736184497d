"""The engine's core for transformers' modules.

Their caches can drop and repeat rows, but cannot be joined. So sequences that start together are a cohort
with a cache of its own, cohorts take turns, and small ones are merged by computing their contexts again.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from milepost.config import RolloutConfig
from milepost.engines.native.core import Pass
from milepost.engines.native.runner import cache_bytes_per_token
from milepost.engines.native.sampler import draw_tokens, fill_scores
from milepost.engines.native.sequence import Scoring, Sequence
from milepost.hardware import upload
from milepost.images import Images
from milepost.models.general.layouts import LeftPadded, shown_left_padded
from milepost.models.general.model import GeneralModel, Passed
from milepost.models.vision.showing import Shown
from milepost.trace import Routes

_PREFILL_SCORES = 2**29
_PASSES_PER_PREFILL = {"cuda": 8, "cpu": 32}
"""A guess at how many decoding passes take as long as a full prefill. It only decides when to merge."""


class _Context(NamedTuple):
    """Sequences with equal ones can share a row of a prefill."""

    tokens: bytes
    images: Images

    @classmethod
    def of(cls, sequence: Sequence) -> "_Context":
        return cls(sequence.tokens.tobytes(), sequence.request.images)


@dataclass(eq=False)
class _Cohort:
    rows: list[Sequence]
    """Those of the cache, including sequences that have left since its last pass."""
    reserved_bytes: int
    """For each row."""
    is_real: Tensor
    cache: Any
    shifts: dict[Sequence, int]
    """What each one's images add to its positions."""
    passes: int = 0


class CohortCore:
    can_look_ahead = False

    def __init__(
        self, model: GeneralModel, config: RolloutConfig, cache_tokens: int, prefill_tokens: int
    ) -> None:
        self.versions, self._model, self._config = [0], model, config
        self._prefill_tokens = prefill_tokens
        self._room_bytes = cache_tokens * cache_bytes_per_token(model.architecture, model.dtype)
        one, two = (self._measure_cache(tokens) for tokens in (1, 2))
        self._token_bytes, self._state_bytes = two - one, 2 * one - two
        """A recurrent layer's state is as large for one token as for thousands."""
        self._waiting: deque[Sequence] = deque()
        self._cohorts: deque[_Cohort] = deque()
        self._running: dict[Sequence, _Cohort] = {}

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if cohort := self._running.pop(sequence, None):
            if not any(row in self._running for row in cohort.rows):
                self._cohorts.remove(cohort)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def launch(self, unread: Tensor | None) -> Pass | None:
        self._merge_small_cohorts()
        if self._waiting and isinstance(scoring := self._waiting[0], Scoring):
            return self._score(scoring)
        if admitted := self._admit():
            return self._prefill(admitted)
        self._cohorts.rotate()
        return self._decode(self._cohorts[0]) if self._cohorts else None

    def change_version(self, version: int, adapter: int) -> None:
        self.versions[adapter] = version
        if self._config.kv_on_update == "recompute":
            self._dissolve(self._cohorts)

    def retract(self) -> None:
        for sequence in self._running:
            sequence.preemptions += 1
        self._dissolve(self._cohorts)

    def release(self) -> None:
        self.retract()
        torch.cuda.empty_cache()

    def allocate(self) -> None:
        """Caches are made as they are needed."""

    def _admit(self) -> list[Sequence]:
        """The first in line, as long as they fit one prefill and can all reach their full length."""
        room = self._room_beside(self._cohorts)
        admitted, contexts, width, growth = list[Sequence](), set[_Context](), 0, 0
        while self._waiting and len(self._running) + len(admitted) < self._config.max_running_requests:
            if isinstance(sequence := self._waiting[0], Scoring):
                break
            contexts.add(_Context.of(sequence))
            width, growth = max(width, len(sequence.tokens)), max(growth, _growth(sequence))
            if (admitted or self._cohorts) and (len(admitted) + 1) * self._row_bytes(width + growth) > room:
                break
            if admitted and not (
                (len(contexts) == 1 or self._prefill_cost(len(contexts), width) <= 1)
                and width + growth <= self._model.architecture.position_limit
                and (self._model.architecture.pads_left or len(sequence.tokens) == len(admitted[0].tokens))
            ):
                break
            admitted.append(self._waiting.popleft())
        return admitted

    def _merge_small_cohorts(self) -> None:
        """Once the passes that they have taken apart have cost as much as a prefill together would."""
        pair = sorted(self._cohorts, key=lambda cohort: cohort.is_real.numel())[:2]
        if len(pair) < 2 or not self._model.architecture.pads_left:
            return
        rows = [row for cohort in pair for row in cohort.rows if row in self._running]
        width = max(len(row.tokens) for row in rows)
        reserved = width + max(map(_growth, rows))
        room = self._room_beside(cohort for cohort in self._cohorts if cohort not in pair)
        fits = (
            reserved <= self._model.architecture.position_limit
            and len(rows) * self._row_bytes(reserved) <= room
        )
        cost = self._prefill_cost(len(rows), width)
        wasted = min(cohort.passes for cohort in pair) / _PASSES_PER_PREFILL[self._model.device.type]
        if fits and cost <= min(wasted, 1):
            self._dissolve(pair)

    def _room_beside(self, cohorts: Iterable[_Cohort]) -> int:
        return self._room_bytes - sum(len(cohort.rows) * cohort.reserved_bytes for cohort in cohorts)

    def _row_bytes(self, tokens: int) -> int:
        return self._state_bytes + tokens * self._token_bytes

    def _prefill_cost(self, rows: int, width: int) -> float:
        """As a share of the most that one pass may take."""
        scores = rows * width**2 * self._model.architecture.query_heads * self._model.holds_attention_scores
        return max(rows * width / self._prefill_tokens, scores / _PREFILL_SCORES)

    def _measure_cache(self, tokens: int) -> int:
        padded = LeftPadded.of([np.zeros(tokens, np.int32)], self._model.device)
        return _bytes_in(self._model.forward(*padded, caches=True).cache.layers)

    def _dissolve(self, cohorts: Iterable[_Cohort]) -> None:
        for cohort in list(cohorts):
            self._cohorts.remove(cohort)
            self._waiting.extendleft(row for row in reversed(cohort.rows) if self._running.pop(row, None))

    def _prefill(self, sequences: list[Sequence]) -> Pass:
        """Equal contexts, such as a group's prompt, are computed once."""
        device, numbers, rows = self._model.device, dict[_Context, int](), []
        for sequence in sequences:
            context = _Context.of(sequence)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = len(sequence.tokens) * (context in numbers)
            sequence.context_version = self.versions[0]
            rows.append(numbers.setdefault(context, len(numbers)))
        ids = [np.frombuffer(context.tokens, np.int32) for context in numbers]
        padded, shown = LeftPadded.of(ids, device), shown_left_padded(ids, [each.images for each in numbers])
        (hidden, cache, shifts), routes = self._forward(*padded, None, shown)
        cache.reorder_cache(index := upload(rows, device))
        reserved = self._row_bytes(padded.tokens.shape[1] + max(map(_growth, sequences)))
        shift_of = dict(zip(sequences, shifts[rows].tolist(), strict=True))
        self._cohorts.append(cohort := _Cohort(sequences, reserved, padded.is_real[index], cache, shift_of))
        self._running |= dict.fromkeys(sequences, cohort)
        own_routes = None if routes is None else [routes[row] for row in rows]
        return self._draw(sequences, hidden[index, -1], own_routes)

    def _decode(self, cohort: _Cohort) -> Pass:
        device, kept = self._model.device, [n for n, row in enumerate(cohort.rows) if row in self._running]
        if len(kept) < len(cohort.rows):
            cohort.cache.reorder_cache(index := upload(kept, device))
            cohort.rows, cohort.is_real = [cohort.rows[n] for n in kept], cohort.is_real[index]
        cohort.is_real, cohort.passes = F.pad(cohort.is_real, (0, 1), value=1), cohort.passes + 1
        newest = [(row.tokens[-1], len(row.tokens) - 1 + cohort.shifts[row]) for row in cohort.rows]
        tokens, positions = upload(newest, device).T
        (hidden, cohort.cache, _), routes = self._forward(
            tokens[:, None], positions[:, None], cohort.is_real, cohort.cache, Shown()
        )
        return self._draw(cohort.rows, hidden[:, -1], None if routes is None else list(routes))

    def _forward(
        self, tokens: Tensor, positions: Tensor, is_real: Tensor, cache: Any, shown: Shown
    ) -> tuple[Passed, Routes | None]:
        """With the `[sequences, length]` routes."""
        chosen: dict[int, Tensor] = {}

        def record(layer: int, experts: Tensor) -> Tensor:
            chosen[layer] = experts
            return experts

        passed = self._model.forward(
            tokens, positions, is_real, cache, caches=True, route=record, shown=shown
        )
        if not (mixture := self._model.architecture.mixture):
            return passed, None
        routes = torch.stack(list(chosen.values()), dim=1).unflatten(0, tokens.shape)
        return passed, routes.to(getattr(torch, mixture.route_dtype.name)).cpu().numpy()

    def _draw(self, sequences: list[Sequence], hidden: Tensor, routes: list[Routes] | None) -> Pass:
        for sequence, own in zip(sequences, routes, strict=True) if routes else ():
            request = sequence.request
            if request.sampling.records_routes:
                new = 1 if sequence.drawn else len(request.prompt) - request.known_routes
                sequence.add_routes(own[-new:].copy())
        return Pass(list(sequences), draw_tokens(self._model, hidden, sequences), [])

    def _score(self, scoring: Scoring) -> Pass:
        scoring.context_version = self.versions[0]
        tokens, positions, _ = LeftPadded.of(
            [np.frombuffer(scoring.tokens.tobytes(), np.int32)], self._model.device
        )
        scored = slice(scoring.reusable, len(scoring.tokens))
        hidden = self._model.forward(tokens, positions, shown=Shown(scoring.request.images)).hidden
        fill_scores(self._model, hidden[0, scored], [(scoring, scored)])
        return Pass([], None, [scoring])


def _bytes_in(holder: object) -> int:
    if isinstance(holder, Tensor):
        return holder.nbytes
    if isinstance(holder, list | tuple | dict):
        return sum(map(_bytes_in, holder.values() if isinstance(holder, dict) else holder))
    return _bytes_in(
        [part for part in getattr(holder, "__dict__", {}).values() if isinstance(part, Tensor | list | dict)]
    )


def _growth(sequence: Sequence) -> int:
    return sequence.request.sampling.max_new_tokens - sequence.drawn
