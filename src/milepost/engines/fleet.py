"""Engines behind one face. A request that an engine drops or cuts off is carried on."""

import asyncio
import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

from milepost.engines.continuation import joined, nothing_yet, rest_of
from milepost.engines.protocol import Completion, EngineLost, Generator, LocalEngine, Request
from milepost.engines.router import Demand, Placement, Room, Router
from milepost.errors import RunError
from milepost.weights import LocalSource, Source

T = TypeVar("T")
_MAX_SETBACKS = 5
"""A request that has met this many failures is more likely their cause than their victim."""


class Fleet(ABC):
    """A `Generator`, inside its `async with` block. A subclass says where the engines live."""

    starts_with_the_model = True
    """Otherwise its engines may hold anything until the first update, which may be to version 0."""

    def __init__(self, engines: int) -> None:
        self.router = Router(engines)
        self.pause_s = 0.0
        """The longest that an engine stood still for the latest update."""
        self.restarts = 0
        self._engines: dict[int, Any] = {}
        """A language model's are `Generator`s. Others are reached through `on_engine`."""
        self._wanted: set[str] = set()

    @abstractmethod
    async def __aenter__(self) -> Self: ...

    @abstractmethod
    async def __aexit__(self, *exception: object) -> None: ...

    @abstractmethod
    async def update_weights(self, version: int, source: Source) -> None:
        """Every token drawn after this returns is drawn by the new weights."""

    async def release_weights(self) -> None:  # noqa: B027 - only a fleet that restarts engines holds on
        """Once this returns, what the last update came from may change or go."""

    async def stalled(self) -> None:
        """Returns if its only engines are new ones, which cannot work before the next update."""
        await asyncio.Future()

    @abstractmethod
    async def sleep(self) -> None:
        """With no request under way. The caches' memory is free until `wake`."""

    @abstractmethod
    async def wake(self) -> None: ...

    @abstractmethod
    def _lose(self, engine: int, error: EngineLost) -> None:
        """Must close the engine's lane, or raise."""

    async def generate(self, request: Request, placement: Placement | None = None) -> Completion:
        """With a placement, the caller holds one of its sessions. Only `abort` yields a fragment."""
        self._wanted.add(request.id)
        try:
            return await (self._complete(request, placement) if placement else self._complete_alone(request))
        finally:
            self._wanted.discard(request.id)

    async def on_engine(self, placement: Placement, name: str, work: Callable[[Any], Awaitable[T]]) -> T:
        """For a request that leaves no fragment. If its engine is lost, it begins again on another."""
        setbacks = list[str]()
        while len(setbacks) < _MAX_SETBACKS:
            engine = self._engines[index := await self.router.engine_of(placement)]
            try:
                return await work(engine)
            except EngineLost as error:
                setbacks.append(self._note_loss(index, engine, error))
        raise _hopeless(name, setbacks)

    async def abort(self, request_id: str) -> None:
        self._wanted.discard(request_id)
        for engine in list(self._engines.values()):
            with suppress(EngineLost):
                await engine.abort(request_id)

    async def _complete_alone(self, request: Request) -> Completion:
        demand = Demand(1, len(request.prompt), request.sampling.max_new_tokens)
        await self.router.vacancy(demand)
        placement = self.router.place(demand)
        try:
            async with self.router.session(placement):
                return await self._complete(request, placement)
        finally:
            self.router.release(placement)

    async def _complete(self, request: Request, placement: Placement) -> Completion:
        reply, setbacks = nothing_yet(request), list[str]()
        while len(setbacks) < _MAX_SETBACKS:
            index = await self.router.engine_of(placement)
            if request.id not in self._wanted:
                return reply
            engine: Generator = self._engines[index]
            try:
                rest = await engine.generate(
                    dataclasses.replace(rest_of(request, reply), affinity=placement.affinity)
                )
            except EngineLost as error:
                setbacks.append(self._note_loss(index, engine, error))
                continue
            reply = joined(reply, rest)
            if reply.finish != "abort" or request.id not in self._wanted:
                return reply
            if request.sampling.stop_strings:
                reply = nothing_yet(request)  # One that spans the cut would go unseen.
            if not len(rest.tokens) or not len(reply.tokens):
                setbacks.append("the engine aborted it")
        raise _hopeless(request.id, setbacks)

    def _note_loss(self, index: int, engine: object, error: EngineLost) -> str:
        if self._engines[index] is engine:
            self._lose(index, error)
        return str(error)


def _hopeless(name: str, setbacks: list[str]) -> RunError:
    return RunError(f"Request {name} failed {len(setbacks)} times. The first time: {setbacks[0]}")


class EmbeddedFleet(Fleet):
    """One engine in this process, whose failure is the run's."""

    def __init__(self, engine: LocalEngine, capacity: Room) -> None:
        super().__init__(1)
        self._engine = self._engines[0] = engine
        self._capacity = capacity

    async def __aenter__(self) -> Self:
        self.router.open(0, self._capacity)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.router.close(0)

    async def update_weights(self, version: int, source: Source) -> None:
        assert isinstance(source, LocalSource)
        began = time.perf_counter()
        await self._engine.update_weights(version, source.tensors())
        self.pause_s = time.perf_counter() - began

    async def sleep(self) -> None:
        await self._engine.sleep()

    async def wake(self) -> None:
        await self._engine.wake()

    def _lose(self, engine: int, error: EngineLost) -> None:
        raise error
