"""Generation and scoring on one SGLang server, and holding them back."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, Protocol

from pydantic_core import from_json

from milepost.engines.continuation import ended, joined, nothing_yet, rest_of
from milepost.engines.http.client import HttpEngine
from milepost.engines.http.connection import RETRY_S, Connection
from milepost.engines.http.wire import AbortBody, GenerateBody, MemoryBody, PauseBody, PauseMode
from milepost.engines.native.checks import check_images
from milepost.engines.protocol import Affinity, Completion, EngineLost, Request
from milepost.engines.sglang.dialect import Json, aborted, check_shown, from_sglang, show, to_sglang
from milepost.engines.sglang.terms import Terms
from milepost.errors import InputError, RunError
from milepost.images import Images
from milepost.trace import Floats, Ints

Hold = Literal["pause", "sleep", "update"]
_MEMORY = MemoryBody(tags=["kv_cache", "cuda_graph"])
"""Never the weights: SGLang would not bring them back, and an update restores only those that are trained."""


class Relay(Protocol):
    """A router that passes each request to one of several servers, and does not say to which."""

    @property
    def clients(self) -> Sequence["SglangClient"]: ...

    async def wait_until_open(self) -> None: ...

    async def generate(self, payload: Json, key: str) -> bytes: ...

    async def recover(self, error: EngineLost) -> None:
        """After a request failed: finds the servers that are at fault, if any, and stops using them."""


class SglangClient(HttpEngine):
    """Its `connection` carries the admin key, and `public` the key for generation."""

    def __init__(self, url: str, terms: Terms, relay: Relay | None) -> None:
        super().__init__(url, terms.keys.admin)
        self.public = Connection(url, terms.keys.api)
        self.version: int | None = None
        """None until the server is known to hold weights of ours."""
        self.adapter: str | None = None
        """The one that requests name. Version 0 needs none, since a new adapter changes nothing."""
        self.data_ranks = 1
        self.image_refusal: str | None = None
        """Why the server may be sent none."""
        self.holds: set[Hold] = set()
        self._released_at = -math.inf
        self._terms, self._relay = terms, relay
        self._own_stops: set[int] = set()
        """End tokens that are added to those of a request: SGLang's own, and placeholders."""
        self._aborting: set[str] = set()
        self._dropped: set[asyncio.Task[bytes]] = set()
        self._under_way = 0
        """Requests that have been sent from here, and not yet answered."""
        self._is_closed = False

    async def generate(self, request: Request) -> Completion:
        try:
            return await self._generate_in_parts(request)
        except RunError as error:
            if not self._relay:
                raise
            raise RunError(
                f"{error} It came through sglang.router_command. A router may drop fields, as sglang-router "
                "0.3 does: use smg 1.13 or later."
            ) from error
        finally:
            if request.id not in self._generating:
                self._aborting.discard(request.id)

    async def score(self, tokens: Ints, first: int, images: Images = ()) -> Floats:
        self._check_images(tokens, images, first)
        while True:
            version, began = self.version, time.monotonic()
            try:
                scores = await super().score(tokens, first, images)
            except RunError:
                if self._has_cut_requests_since(began):
                    continue
                raise
            if version == self.version:
                return scores

    async def abort(self, request_id: str) -> None:
        if not (generating := self._generating.get(request_id)):
            return
        self._aborting.add(request_id)
        # SGLang remembers an abort that overtakes its request, but a paused server may not answer that.
        self._send_abort(generating.rid)
        while not (await asyncio.wait([generating.call], timeout=RETRY_S))[0]:
            if any(client.holds for client in self._candidates()) and generating.call not in self._dropped:
                self._dropped.add(generating.call)
                generating.call.add_done_callback(self._dropped.discard)
                generating.call.cancel()

    async def pause(self, mode: PauseMode = "in_place") -> None:
        await self.hold("pause", mode)

    async def resume(self) -> None:
        await self.release("pause")

    async def sleep(self) -> None:
        await self.hold("sleep", "retract")
        await self.connection.call("/release_memory_occupation", _MEMORY)

    async def wake(self) -> None:
        await self.connection.call("/resume_memory_occupation", _MEMORY)
        await self.release("sleep")

    async def hold(self, reason: Hold, mode: PauseMode) -> None:
        """The server has one pause, which lasts until every reason for it is released."""
        self.holds.add(reason)
        if self._terms.lora:
            await self._recall_requests()
        if self._terms.pauses_abort:
            # SGLang tells only the experts of a token's latest pass, so requests hand theirs in first. Even
            # one that waits in place may be retracted later, for room.
            # Nor does it unload an adapter while a request holds it, even one whose caller has gone.
            await self.connection.call("/pause_generation", PauseBody(mode="abort"))
        await self.connection.call("/pause_generation", PauseBody(mode=mode))

    async def release(self, reason: Hold) -> None:
        self.holds.discard(reason)
        self._released_at = time.monotonic()
        if not self.holds:
            await super().resume()

    async def close(self) -> None:
        self._is_closed = True
        await self.public.close()
        await super().close()

    async def _generate_in_parts(self, request: Request) -> Completion:
        """Carries on after the cuts that are nobody's failure: our pauses, and SGLang's own end tokens."""
        reply, asked = nothing_yet(request), request
        while True:
            self._check_images(asked.prompt, asked.images, len(asked.prompt))
            began, part = time.monotonic(), await super().generate(asked)
            reply = ended(request, joined(reply, part), len(reply.tokens), self._terms.model.decode)
            stopped_unasked = not self._own_stops.isdisjoint(part.tokens[-1:].tolist())
            is_harmless = stopped_unasked or self._has_cut_requests_since(began)
            if reply.finish != "abort" or request.id in self._aborting or not is_harmless:
                return reply
            if len(reply.tokens):
                context = int(reply.sampled.context_versions[-1])
                asked = dataclasses.replace(rest_of(request, reply), kept_version=context)

    def _check_images(self, tokens: Ints, images: Images, end: int) -> None:
        check_images(tokens[:end], images, self._terms.shape)
        if images and self._terms.eyes:
            self._terms.eyes.check(tokens, images)
            for client in {self, *self._candidates()}:
                if client.image_refusal:
                    raise InputError(client.image_refusal)

    def _has_cut_requests_since(self, moment: float) -> bool:
        clients = {self, *self._candidates()}
        return self._terms.pauses_abort and any(c.holds or c._released_at >= moment for c in clients)

    def _candidates(self) -> Sequence["SglangClient"]:
        return self._relay.clients if self._relay else [self]

    def _peers(self) -> Sequence["SglangClient"]:
        """Those among whose servers its own shares requests. One that is starting has none yet."""
        return self._candidates() if self in self._candidates() else [self]

    def _send_abort(self, rid: str) -> None:
        for client in {self, *self._candidates()}:
            client._start_abort(AbortBody(rid=rid))

    def _start_abort(self, body: AbortBody) -> None:
        """Without waiting. A server that cannot be reached has no request left to end."""
        with suppress(EngineLost):
            call = self.connection.start("/abort_request", body)
            call.add_done_callback(lambda call: call.cancelled() or call.exception())

    async def _recall_requests(self) -> None:
        """A request cannot change its adapter, so none may wait at a paused server for the next."""
        while any(client._under_way for client in self._peers()):
            for client in self._peers():
                client._start_abort(AbortBody(abort_all=True))
            await asyncio.sleep(RETRY_S)

    async def _wait_for_one_adapter(self, relay: Relay | None) -> None:
        """Until every server that a request could reach holds the same, and none is paused."""
        while not self._is_closed:
            if relay:
                await relay.wait_until_open()
            clients = relay.clients if relay else self._peers()
            if len({client.adapter for client in clients}) == 1 and not any(c.holds for c in clients):
                return
            await asyncio.sleep(RETRY_S)
        raise EngineLost(f"The engine at {self.public.url} was closed")

    def _submit(self, body: GenerateBody, affinity: Affinity | None) -> asyncio.Task[bytes]:
        ids, vocab_size = body.input_ids or [], self._terms.model.architecture.vocab_size
        if not ids or max(ids) >= vocab_size:  # An id that the model lacks would end the server.
            raise ValueError(f"a prompt must hold at least one id, and all must be below {vocab_size}")
        if len(ids) + body.sampling_params.max_new_tokens > self._terms.context_tokens:
            raise ValueError(
                f"{len(ids)} tokens and {body.sampling_params.max_new_tokens} new ones do not fit in the "
                f"context of {self._terms.context_tokens}"
            )
        return asyncio.create_task(self._exchange(body, affinity))

    async def _exchange(self, body: GenerateBody, affinity: Affinity | None) -> bytes:
        try:
            if not (self._relay and affinity):
                return await self._ask(body, affinity, None)
            await self._relay.wait_until_open()
            try:
                return await self._ask(body, affinity, self._relay)
            except EngineLost as error:  # Which says nothing against this server.
                self._send_abort(str(body.rid))
                await self._relay.recover(error)
                return aborted(body)
        except asyncio.CancelledError:
            self._send_abort(str(body.rid))  # SGLang takes seconds to notice a closed connection.
            if (task := asyncio.current_task()) in self._dropped and task and not task.uncancel():
                return aborted(body)
            raise

    async def _ask(self, body: GenerateBody, affinity: Affinity | None, relay: Relay | None) -> bytes:
        reading = await self._terms.eyes.read(body) if self._terms.eyes else None
        if self._terms.lora:
            await self._wait_for_one_adapter(relay)
        payload, context, clients = to_sglang(body), None, relay.clients if relay else [self]
        if reading:
            show(payload, body, reading, self._terms.placeholders)
        adapted = None
        if clients and clients[0].adapter:
            payload["lora_path"], adapted = clients[0].adapter, clients[0].version
        if self._terms.rollout.kv_on_update == "keep":
            # The cache outlives updates, so each version has a part of its own, which later turns return to.
            newest = min(client.version or 0 for client in clients)
            kept = body.sampling_params.custom_params.kept_version
            context = newest if kept is None else min(kept, newest)
            payload["cache_salt"] = self._terms.labels.of(context)
        rank = None
        if affinity and (ranks := min(client.data_ranks for client in clients)) > 1:
            rank = payload["routed_dp_rank"] = affinity.group % ranks

        content = await self._send(payload, affinity, relay)
        with self.public.reading("reply to /generate"):
            try:
                reply = from_json(content)
                if rank is not None and reply["meta_info"].get("dp_rank", rank) != rank:
                    raise ValueError(f"it did not run on data-parallel rank {rank}")
                self._undo_own_stop(reply, body)
                if reading:
                    check_shown(reply, body, reading)
                return from_sglang(reply, body, self._terms, context, adapted)
            except (LookupError, TypeError) as error:
                raise ValueError(f"it lacks a field: {error}") from error

    async def _send(self, payload: Json, affinity: Affinity | None, relay: Relay | None) -> bytes:
        self._under_way += 1
        try:
            if relay and affinity:
                return await relay.generate(payload, f"{affinity.engine}-{affinity.group}")
            return await self.public.call("/generate", payload)
        except ValueError as error:
            if "lora_path" in payload and payload["lora_path"] in str(error):
                raise EngineLost(f"it no longer holds the run's adapter: {error}") from error
            raise
        finally:
            self._under_way -= 1

    def _undo_own_stop(self, reply: Json, body: GenerateBody) -> None:
        params, meta = body.sampling_params, reply["meta_info"]
        token = meta["finish_reason"].get("matched")
        if isinstance(token, int) and token not in (params.stop_token_ids or ()):
            self._own_stops.add(token)
            is_full = len(reply["output_ids"]) == params.max_new_tokens
            meta["finish_reason"] = {"type": "length" if is_full else "abort"}
