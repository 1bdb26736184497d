"""A real server on the test's own event loop, so that the test can look at its engine."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from dataclasses import dataclass
from io import BytesIO

import aiohttp

from milepost.config import ModelConfig, RolloutConfig
from milepost.engines.http.client import HttpEngine
from milepost.engines.http.loading import ServedModel
from milepost.engines.http.server import serving
from milepost.engines.native import NativeEngine

TOKEN = "a-test-token"
DEADLINE_S = 120


@dataclass
class Served:
    url: str
    engine: NativeEngine
    client: HttpEngine

    async def call(self, path, body=None, headers=None):
        """The status and the reply. Bytes are sent as they are, and no body makes it a GET."""
        headers = {"Authorization": f"Bearer {TOKEN}"} if headers is None else headers
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        method, data = ("GET", None) if data is None else ("POST", BytesIO(data))
        async with aiohttp.request(method, self.url + path, data=data, headers=headers) as response:
            return response.status, json.loads(await response.read() or "null")


@asynccontextmanager
async def served(folder, **settings):
    rollout = RolloutConfig(**{"max_running_requests": 32} | settings)
    model = ServedModel(ModelConfig(path=str(folder), device="cpu", precision="fp32"), rollout)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with serving(model, listener, TOKEN), connected(listener) as client:
            yield Served(url_of(listener), model.engine, client)


@asynccontextmanager
async def connected(listener):
    client = HttpEngine(url_of(listener), TOKEN)
    try:
        yield client
    finally:
        await client.close()


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def run(scenario):
    return asyncio.run(asyncio.wait_for(scenario, DEADLINE_S))


async def until(condition):
    while not condition():
        await asyncio.sleep(0)


def bits(completion):
    """All of a completion but its usage, in a form that compares bit for bit."""
    sampled = completion.sampled
    arrays = [completion.tokens, sampled.logprobs, sampled.versions, sampled.context_versions]
    arrays += [completion.unrestricted_logprobs, *(sampled.kept or [None])]
    exact = [None if array is None else (array.dtype, array.tobytes()) for array in arrays]
    return exact, sampled.temperature, completion.finish
