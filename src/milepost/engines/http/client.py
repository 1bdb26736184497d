"""An engine in another process, reached over HTTP."""

import asyncio
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pydantic import ValidationError

from milepost.engines.http.connection import RETRY_S, Connection
from milepost.engines.http.translation import body_of, completion_of, scores_of, scoring_body_of
from milepost.engines.http.wire import (
    AbortBody,
    ContinueBody,
    GenerateBody,
    GenerateReply,
    MemoryBody,
    PauseBody,
    PauseMode,
    ServerInfo,
    describe_problem,
)
from milepost.engines.protocol import Affinity, Completion, Request, check_scored_range
from milepost.images import Images
from milepost.runtime.workers import Worker
from milepost.trace import Floats, Ints

_CACHE = MemoryBody(tags=["kv_cache"])


def url_of(worker: Worker) -> str:
    address = worker.place.address
    return f"http://{f'[{address}]' if ':' in address else address}:{worker.port}"


class _Generating(NamedTuple):
    rid: str
    call: asyncio.Task[bytes]


class Client:
    """Of any engine's server. Its calls fail as those of a `Connection` do."""

    def __init__(self, url: str, token: str | None) -> None:
        self.connection = Connection(url, token)

    async def sleep(self) -> None:
        await self.connection.call("/release_memory_occupation", _CACHE)

    async def wake(self) -> None:
        await self.connection.call("/resume_memory_occupation", _CACHE)

    async def check_health(self) -> None:
        await self.connection.call("/health")

    async def close(self) -> None:
        await self.connection.close()


class HttpEngine(Client):
    """An `Engine`."""

    def __init__(self, url: str, token: str | None) -> None:
        super().__init__(url, token)
        self._generating: dict[str, _Generating] = {}

    async def generate(self, request: Request) -> Completion:
        """Cancelling this drops its connection, which aborts the request."""
        if request.id in self._generating:
            raise ValueError(f"request {request.id} is already running")
        # SGLang aborts by prefix, and may still hold an earlier attempt. These are unique and equally long.
        rid = uuid.uuid4().hex
        with _checking(f"request {request.id}"):
            body = body_of(request, rid)
        call = self._submit(body, request.affinity)
        self._generating[request.id] = _Generating(rid, call)
        try:
            reply = await self.connection.result(call)
        finally:
            del self._generating[request.id]
        with self.connection.reading(f"reply to request {request.id}"):
            return completion_of(GenerateReply.model_validate_json(reply), body, request)

    async def score(self, tokens: Ints, first: int, images: Images = ()) -> Floats:
        check_scored_range(tokens, first)
        with _checking("the tokens to score"):
            body = scoring_body_of(tokens, first, uuid.uuid4().hex, images)
        reply = await self.connection.result(self._submit(body, None))
        with self.connection.reading("reply with scores"):
            return scores_of(GenerateReply.model_validate_json(reply), tokens, first)

    def _submit(self, body: GenerateBody, affinity: Affinity | None) -> asyncio.Task[bytes]:
        """A subclass may check the body, add to it, or start it on another connection."""
        return self.connection.start("/generate", body)

    async def abort(self, request_id: str) -> None:
        generating = self._generating.get(request_id)
        # An abort can overtake its request, and then finds nothing to end.
        while generating and not generating.call.done():
            await self.connection.call("/abort_request", AbortBody(rid=generating.rid))
            await asyncio.wait([generating.call], timeout=RETRY_S)

    async def pause(self, mode: PauseMode = "in_place") -> None:
        await self.connection.call("/pause_generation", PauseBody(mode=mode))

    async def resume(self) -> None:
        await self.connection.call("/continue_generation", ContinueBody())

    async def info(self) -> ServerInfo:
        return await self.connection.ask("/model_info", None, ServerInfo)


@contextmanager
def _checking(what: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise ValueError(f"{what}: {describe_problem(error)}") from error
