"""The native engine's face: requests in, completions out, one forward pass at a time."""

import asyncio
from typing import Literal

import torch

from milepost.config import MAX_KEPT_TOKENS, RolloutConfig
from milepost.engines.native.pages import PAGE_TOKENS, PagePool, pages_for
from milepost.engines.native.runner import Runner, cache_bytes_per_token
from milepost.engines.native.sampler import draw_tokens
from milepost.engines.native.scheduler import Scheduler
from milepost.engines.native.sequence import Decode, Sequence
from milepost.engines.protocol import Completion, Request
from milepost.errors import InputError
from milepost.hardware import free_bytes
from milepost.models import Decoder, NamedWeights
from milepost.trace import Finish

_PREFILL_TOKENS = {"cuda": 8192, "cpu": 1024}
_CACHE_SHARE_OF_FREE_MEMORY = 0.45
"""The rest is left for the trainer's activations."""


class NativeEngine:
    """Runs on its caller's event loop, so whatever else runs there falls between two forward passes."""

    def __init__(
        self, model: Decoder, config: RolloutConfig, decode: Decode, reserved_bytes: int = 0
    ) -> None:
        """The model becomes the engine's own, as version 0. `decode` serves stop strings.

        `reserved_bytes` of the free memory are a trainer's, and the cache takes its share of the rest.
        """
        self._model, self._decode = model, decode
        pages = _cache_pages(model, config, reserved_bytes)
        self.cache_tokens = pages * PAGE_TOKENS
        self._scheduler = Scheduler(
            PagePool(pages), config.max_running_requests, _PREFILL_TOKENS[model.device.type]
        )
        with torch.no_grad():
            self._runner = Runner(model, pages, config.max_running_requests)
        self._requests: dict[str, tuple[Sequence, asyncio.Future[Completion]]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._fault: BaseException | None = None

    async def generate(self, request: Request) -> Completion:
        self._check(request)
        sequence = Sequence(request)
        result: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._requests[request.id] = (sequence, result)
        self._scheduler.add(sequence)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await result
        except asyncio.CancelledError:
            await self.abort(request.id)
            raise

    async def abort(self, request_id: str) -> None:
        if request_id in self._requests:
            self._end(request_id, "abort")

    async def update_weights(self, version: int, weights: NamedWeights) -> None:
        if version <= self._scheduler.version:
            raise ValueError(f"version {version} does not follow version {self._scheduler.version}")
        try:
            self._model.load_weights(weights)
        except BaseException as error:
            self._fault = error  # Half of an update must not be sampled from.
            raise
        self._fault = None
        self._scheduler.change_version(version)

    def _check(self, request: Request) -> None:
        shape, prompt, sampling = self._model.architecture, request.prompt, request.sampling
        if request.id in self._requests:
            raise ValueError(f"request {request.id} is already running")
        if not len(prompt) or prompt.min() < 0 or prompt.max() >= shape.vocab_size:
            raise ValueError(f"request {request.id} needs a prompt of ids from 0 to {shape.vocab_size - 1}")
        if not 0 < sampling.max_new_tokens <= shape.context_tokens - len(prompt):
            raise ValueError(f"request {request.id} does not fit a context of {shape.context_tokens} tokens")
        if (sampling.top_k or 0) > MAX_KEPT_TOKENS:
            raise ValueError(f"request {request.id} has a top_k above {MAX_KEPT_TOKENS}")

    async def _drive(self) -> None:
        try:
            while self._requests:
                self._step()
                await asyncio.sleep(0)
        except Exception as error:
            self._fault = error  # The cache may name pages that were never written.
            for sequence, result in self._requests.values():
                self._scheduler.remove(sequence)
                if not result.done():
                    result.set_exception(error)
            self._requests.clear()

    @torch.no_grad()
    def _step(self) -> None:
        if self._fault:
            raise self._fault
        batch = self._scheduler.next_batch()
        hidden = self._runner.run(batch)
        if not batch.drawing:
            return
        draws = draw_tokens(self._model, hidden, batch.drawing)
        for sequence, (token, logprob, kept) in zip(batch.drawing, draws, strict=True):
            sequence.append(token, logprob, self._scheduler.version, kept)
            if finish := sequence.finish(self._decode):
                self._end(sequence.request.id, finish)

    def _end(self, request_id: str, finish: Finish | Literal["abort"]) -> None:
        sequence, result = self._requests.pop(request_id)
        self._scheduler.remove(sequence)
        if not result.done():
            result.set_result(sequence.completion(finish))


def _cache_pages(model: Decoder, config: RolloutConfig, reserved_bytes: int) -> int:
    """Enough for every running request at full length, memory permitting, and always enough for one."""
    per_request = pages_for(model.architecture.context_tokens)
    if config.kv_cache_tokens:
        pages = pages_for(config.kv_cache_tokens)
    else:
        page_bytes = PAGE_TOKENS * cache_bytes_per_token(model.architecture, model.dtype)
        affordable = (
            int(max(0, free_bytes(model.device) - reserved_bytes) * _CACHE_SHARE_OF_FREE_MEMORY) // page_bytes
        )
        pages = min(affordable, config.max_running_requests * (per_request + 1))
    if pages < per_request:
        raise InputError(
            f"The key-value cache has room for {pages * PAGE_TOKENS} tokens, but a prompt and its reply may "
            f"take {model.architecture.context_tokens}. Lower rollout.max_new_tokens, or free some memory."
        )
    return pages
