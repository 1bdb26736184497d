"""The native engine's face: requests in, completions out, one forward pass at a time."""

import asyncio
import time
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from typing import Literal, cast

import torch
from torch import Tensor

from milepost.config import RolloutConfig
from milepost.engines.native.adapters import AdapterBank
from milepost.engines.native.checks import check_request, check_scoring
from milepost.engines.native.cohorts import CohortCore
from milepost.engines.native.core import Core, Pass
from milepost.engines.native.paged import PagedCore
from milepost.engines.native.pages import PAGE_TOKENS, pages_for
from milepost.engines.native.runner import cache_bytes_per_token
from milepost.engines.native.sequence import Decode, Scoring, Sequence
from milepost.engines.protocol import Completion, Request
from milepost.errors import InputError
from milepost.hardware import free_bytes, wait_for_stream
from milepost.images import Images
from milepost.models import NOTHING_MORE, Architecture, Decoder, Model, NamedWeights, Wanted
from milepost.models.general.model import GeneralModel
from milepost.models.network import copy_weights, pair_weights
from milepost.trace import Finish, Floats, Ints

_PREFILL_TOKENS = {"cuda": 8192, "cpu": 1024}
_PASS_S_PER_TURN = 0.002
"""An idle turn takes about a hundredth of this."""
_MAX_SPARE_TURNS = 32
_GIVING_WAY_S, _GIVING_WAY_POLL_S = 0.3, 0.005
_CACHE_SHARE_OF_FREE_MEMORY = 0.85
"""Unless the cache's size is given. The rest is for a forward pass."""


class NativeEngine:
    """Runs on its caller's event loop, so whatever else runs there falls between two forward passes."""

    def __init__(
        self,
        model: Model,
        config: RolloutConfig,
        decode: Decode,
        serving: bool = False,
        adapters: int = 1,
        trainer_busy_s: Callable[[], float | None] = lambda: None,
    ) -> None:
        """The model becomes the engine's own, as version 0 of all `adapters`. `decode` is for stop strings.

        An HTTP call takes many turns of the event loop, so when `serving`, a slow pass is followed by more.
        `trainer_busy_s` tells how long a trainer in this process has been at its job, if it has one.
        """
        self._model, self._decode, self._serving = model, decode, serving
        self._trainer_busy_s = trainer_busy_s
        model.load_towers()
        self._bank = AdapterBank(cast(Decoder, model), adapters) if adapters > 1 else None
        room_bytes = int(free_bytes(model.device) * _CACHE_SHARE_OF_FREE_MEMORY)
        self.cache_tokens = plan_cache_tokens(model.architecture, model.dtype, config, room_bytes)
        with torch.no_grad():
            self._core = _core_for(model, config, self.cache_tokens, self._bank)
        self._looks_ahead = self._core.can_look_ahead and _looks_ahead(model.device)
        # On a stream of its own, a pass does not queue behind all of a trainer's kernels.
        self._stream = torch.cuda.Stream(model.device) if model.device.type == "cuda" else None
        wait_for_stream(self._model.device)
        self._requests: dict[str, tuple[Sequence, asyncio.Future[Completion]]] = {}
        self._unread: Pass | None = None
        self._driver: asyncio.Task[None] | None = None
        self.paused = self.asleep = False
        self.updating = False
        """Its weights may be half old and half new, so requests wait."""
        self.fault: Exception | None = None
        """What crashed a pass. Requests fail with it until the next update."""

    @property
    def version(self) -> int:
        return self._core.versions[0]

    @property
    def requests(self) -> int:
        """Running or waiting."""
        return len(self._requests)

    async def generate(self, request: Request) -> Completion:
        check_request(request, self._model.architecture)
        if not 0 <= request.adapter < len(self._core.versions):
            raise ValueError(f"request {request.id} names adapter {request.adapter}, which this engine lacks")
        return await self._complete(Sequence(request))

    async def score(self, tokens: Ints, first: int, images: Images = ()) -> Floats:
        return (await self.score_as(uuid.uuid4().hex, tokens, first, images)).sampled.logprobs

    async def score_as(
        self, request_id: str, tokens: Ints, first: int, images: Images = (), wanted: Wanted = NOTHING_MORE
    ) -> Completion:
        """Scores `tokens[first:]` as if they had been drawn. After an abort, the completion holds none."""
        check_scoring(tokens, first, images, self._model.architecture, wanted)
        return await self._complete(Scoring(request_id, tokens, first, images, wanted))

    async def abort(self, request_id: str) -> None:
        self._read_pass()
        if request_id in self._requests:
            self._end(request_id, "abort")

    async def pause(self) -> None:
        self._settle()
        self.paused = True

    async def resume(self) -> None:
        self.paused = False
        self._start_driver()

    def retract(self) -> None:
        """Running requests keep their tokens, and give up their pages until their next turn."""
        self._settle()
        self._core.retract()

    async def sleep(self) -> None:
        if not self.asleep:
            self._settle()
            self.asleep = True
            self._core.release()

    async def wake(self) -> None:
        """If the memory is still taken, this raises and the engine sleeps on."""
        if self.asleep:
            self._core.allocate()
            wait_for_stream(self._model.device)  # Its kernels may be the memory's last users.
            self.asleep = False
            self._start_driver()

    async def update_weights(self, version: int, weights: NamedWeights, adapter: int = 0) -> None:
        targets = self.begin_update(version, adapter)
        if self._model.architecture.adapter:
            # Hundreds of small tensors, whose time is that of their launches.
            sources, places = zip(*pair_weights(weights, targets), strict=True)
            torch._foreach_copy_(places, sources)
        else:
            copy_weights(weights, targets)
        self.end_update(version, adapter)

    def begin_update(self, version: int, adapter: int = 0) -> dict[str, Tensor]:
        """The weights themselves, to write to. Whatever fails, nothing is sampled until `end_update`."""
        if version <= (held := self._core.versions[adapter]):
            raise ValueError(f"version {version} does not follow version {held}")
        self._settle()
        self.updating = True
        return self._bank.weights(adapter) if self._bank else self._model.published_weights()

    def end_update(self, version: int, adapter: int = 0) -> None:
        """Writes on any stream but this thread's current one must have ended."""
        if self._bank:
            self._bank.refresh(adapter)
        wait_for_stream(self._model.device)
        self.updating, self.fault = False, None
        self._core.change_version(version, adapter)
        self._start_driver()

    async def _complete(self, sequence: Sequence) -> Completion:
        request_id = sequence.request.id
        if request_id in self._requests:
            raise ValueError(f"request {request_id} is already running")
        if self.fault:
            raise self.fault
        result: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._requests[request_id] = (sequence, result)
        self._core.add(sequence)
        self._start_driver()
        try:
            return await result
        except asyncio.CancelledError:
            if self._requests.get(request_id) == (sequence, result):
                self._end(request_id, "abort")
            raise

    def _settle(self) -> None:
        """Finishes the pass under way."""
        self._read_pass()
        if self._stream:
            self._stream.synchronize()  # A prefill chunk draws no token, so nothing has waited for it.

    def _start_driver(self) -> None:
        if self._requests and (self._driver is None or self._driver.done()):
            self._driver = asyncio.create_task(self._drive())

    async def _drive(self) -> None:
        try:
            while self._requests and not (self.paused or self.asleep or self.updating or self.fault):
                if self._gives_way():
                    await asyncio.sleep(_GIVING_WAY_POLL_S)
                    continue
                began = time.monotonic()
                with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                    self._step()
                spare_turns = int((time.monotonic() - began) / _PASS_S_PER_TURN) if self._serving else 0
                for _ in range(1 + min(spare_turns, _MAX_SPARE_TURNS)):
                    await asyncio.sleep(0)
        except Exception as error:
            self._fail(error)

    def _gives_way(self) -> bool:
        """A short training step is all launches, and takes three times as long while it shares the GIL."""
        busy_s = self._trainer_busy_s()
        return self._looks_ahead and busy_s is not None and busy_s < _GIVING_WAY_S

    @torch.no_grad()
    def _step(self) -> None:
        """Looking ahead, a pass starts before the last one's tokens are read, so host and GPU overlap.

        A sequence that turns out to have stopped has wasted a row.
        """
        last = self._unread and self._unread.drawing
        launched = self._core.launch(last.tokens if last else None)
        for scoring in launched.scored if launched else ():
            self._end(scoring.request.id, "length")
        self._read_pass()
        self._unread = launched
        versions = self._core.versions
        for row, sequence in enumerate(launched.sequences if launched else ()):
            if sequence.expect(row, versions[sequence.adapter]):
                self._core.remove(sequence)
        # An engine that never waited for the GPU would starve a trainer's thread of the GIL.
        if not self._looks_ahead or self._trainer_busy_s() is not None:
            self._read_pass()

    def _read_pass(self) -> None:
        unread, self._unread = self._unread, None
        if not unread:
            return
        try:
            if unread.read_routes:
                unread.read_routes()
            for sequence, draw in zip(
                unread.sequences, unread.drawing.read() if unread.drawing else (), strict=True
            ):
                if (live := self._requests.get(sequence.request.id)) and live[0] is sequence:
                    sequence.fill(draw)
                    if finish := sequence.finish(self._decode):
                        self._end(sequence.request.id, finish)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.fault = error  # The cache may name pages that were never written.
        for sequence, result in self._requests.values():
            self._core.remove(sequence)
            if not result.done():
                result.set_exception(error)
        self._requests.clear()

    def _end(self, request_id: str, finish: Finish | Literal["abort"]) -> None:
        sequence, result = self._requests.pop(request_id)
        self._core.remove(sequence)
        if not result.done():
            result.set_result(sequence.completion(finish))


def _core_for(model: Model, config: RolloutConfig, cache_tokens: int, bank: AdapterBank | None) -> Core:
    prefill_tokens = _PREFILL_TOKENS[model.device.type]
    if isinstance(model, Decoder):
        return PagedCore(model, config, cache_tokens, prefill_tokens, bank)
    assert isinstance(model, GeneralModel)
    return CohortCore(
        model, config, cache_tokens, 2 * prefill_tokens
    )  # No decoding waits inside its prefills.


def _looks_ahead(device: torch.device) -> bool:
    return device.type == "cuda"


def plan_cache_tokens(
    shape: Architecture, dtype: torch.dtype, config: RolloutConfig, room_bytes: int, token_bytes: int = 0
) -> int:
    """Enough for every running request at full length, room permitting, and always enough for one.

    Unless `token_bytes` is given, a token takes what it does in this engine.
    """
    token_bytes = token_bytes or cache_bytes_per_token(shape, dtype)
    per_request = pages_for(shape.context_tokens)
    if config.kv_cache_tokens:
        pages = pages_for(config.kv_cache_tokens)
    else:
        affordable = max(0, room_bytes) // (PAGE_TOKENS * token_bytes)
        pages = min(affordable, config.max_running_requests * (per_request + 1))
    if pages < per_request:
        raise InputError(
            f"The key-value cache has room for {pages * PAGE_TOKENS} tokens, but a prompt and its reply may "
            f"take {shape.context_tokens}. Lower rollout.max_new_tokens or rollout.max_context_tokens, "
            "or free some memory."
        )
    return pages * PAGE_TOKENS
