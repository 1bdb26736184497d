"""An SGLang server in a fleet: its health, and the ways in which it takes weights or an adapter."""

import asyncio
import secrets
import time
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from milepost.config import ModelConfig
from milepost.engines.http.connection import RETRY_S
from milepost.engines.protocol import EngineLost
from milepost.engines.router import Room
from milepost.engines.sglang import mirror
from milepost.engines.sglang.client import Relay, SglangClient
from milepost.engines.sglang.dialect import Json
from milepost.engines.sglang.lora import folders
from milepost.engines.sglang.lora.layout import AdapterLayout
from milepost.engines.sglang.lora.loader import replace_adapter, unload_adapters
from milepost.engines.sglang.lora.trial import fault_in_adapting
from milepost.engines.sglang.proof import Prover
from milepost.engines.sglang.suitability import faults
from milepost.engines.sglang.terms import Terms
from milepost.engines.sglang.trial import TRIAL_TOKENS, fault_in_drawing, fault_in_images, fault_in_routes
from milepost.engines.sglang.wire import ModelInfo, ServerInfo
from milepost.engines.sglang.witnesses import Witness, map_folder, witness_of
from milepost.engines.watched import START_TIMEOUT_S, WatchedEngine
from milepost.errors import InputError
from milepost.runtime.calls import Call, Unreachable, call_worker
from milepost.runtime.workers import TOKEN_VARIABLE, Launch, Place, Slot, Worker, threads_environment
from milepost.weights import Source
from milepost.weights.groups import UpdateGroup
from milepost.weights.shards import Piece, Spec

T = TypeVar("T")
PARTING_TIMEOUT_S = 10.0
_HEALTH_INTERVAL_S = 2.0


class SglangServer(WatchedEngine):
    """After an update that failed, it stays paused until one succeeds."""

    client: SglangClient
    place: Place
    members: int

    def __init__(self, terms: Terms, relay: Relay | None, slot: Slot, threads: int, log: Path) -> None:
        """The mirror, for `disk-delta` and for adapters, runs in `slot`."""
        super().__init__(terms.rollout.engine_timeout_s)
        self._terms, self._relay, self._slot, self._threads, self._log = terms, relay, slot, threads, log
        self._has_started = asyncio.Event()
        self._foreign_label: str | None = None
        """What it called its weights when we found it, until we have begun to replace them."""
        self._groups: set[str] = set()
        self._mirror: Worker | None = None
        self._mirror_token = secrets.token_urlsafe()
        self._orders = 0
        """Calls under way that may keep its scheduler from answering."""
        self._next_health_check: float | None = None
        self._stopped_at = 0.0
        self._has_taken_weights = self._has_been_tried = False

    @abstractmethod
    async def _find(self) -> ServerInfo:
        """Waits until it answers."""

    @abstractmethod
    async def _check_model(self, prover: Prover) -> None:
        """Raises InputError unless its weights are ours to use, or to replace."""

    async def room(self) -> Room:
        try:
            return await self.within(self._start(), "was loading", START_TIMEOUT_S)
        finally:
            self._has_started.set()

    async def sleep(self) -> None:
        await self._order(self.client.sleep(), "did not go to sleep")

    async def wake(self) -> None:
        await self._order(self.client.wake(), "did not wake")
        await self._try_drawing()

    async def probe(self) -> None:
        """Raises EngineLost unless it answers now, with weights of ours."""
        await self.within(self._check_label(), "answered no health check")

    async def join_group(self, group: UpdateGroup, first_rank: int) -> None:
        self._groups.add(group.name)
        body = {
            "master_address": group.address,
            "master_port": group.port,
            "rank_offset": first_rank,
            "world_size": group.size,
            "group_name": group.name,
            "backend": group.backend,
        }
        await self._post("/init_weights_update_group", body)

    async def leave_group(self, name: str) -> None:
        self._groups.discard(name)
        await self._post("/destroy_weights_update_group", {"group_name": name})

    async def receive_broadcast(
        self, version: int, group_name: str, buckets: Sequence[Sequence[Spec]]
    ) -> None:
        await self._stop()
        target = {"selector": "target"}  # A draft model keeps its own tensors, whose names are the same.
        try:
            await self._post("/begin_weight_update", target)
        except ValueError:  # An update that failed is still open.
            with suppress(ValueError):
                await self._post("/end_weight_update", {})
            await self._post("/begin_weight_update", target)
        for bucket in buckets:
            body = {
                "names": [spec.name for spec in bucket],
                "dtypes": [spec.dtype.removeprefix("torch.") for spec in bucket],
                "shapes": [spec.shape for spec in bucket],
                "group_name": group_name,
                "load_format": "flattened_bucket",
                "flush_cache": False,
            }
            await self._post("/update_weights_from_distributed", body | target)

    async def commit(self, version: int, pieces: Sequence[Piece], source: Source) -> float:
        await self._post("/end_weight_update", {})
        return await self._go_on(version, partial(self._terms.trainer.digests, version, source))

    async def take_folder(self, version: int, folder: Path) -> float:
        if self._terms.lora:
            return await self._take_adapter(version, folders.from_snapshot, folder)
        if staging := self._terms.staging:
            folder = await asyncio.to_thread(staging.as_served, version, folder)
        return await self._load(version, folder, witness_of(await asyncio.to_thread(map_folder, folder)))

    async def take_delta(self, version: int, folder: Path) -> float:
        if self._terms.lora:
            return await self._take_adapter(version, folders.from_delta, folder, version)
        advancing = self._call_mirror(mirror.advance, folder, version)
        mirrored = await self.within(advancing, "had no delta applied", self._update_timeout_s)
        return await self._load(version, mirrored, partial(self._call_mirror, mirror.digests))

    async def _start(self) -> Room:
        info, rollout = await self._find(), self._terms.rollout
        for fault in faults(info, self._terms):
            raise self._refusal(fault)
        if self._terms.eyes and (blindness := self._terms.eyes.fault_in(info)):
            if self._terms.expects_images:
                raise self._refusal(blindness)
            self.client.image_refusal = str(self._refusal(blindness))
        self.members, self.client.data_ranks = info.tp_size, info.parallelism.caches
        self._prover = Prover(self.client.connection, info, self._terms)
        await self._check_model(self._prover)
        if self._terms.lora:
            await self._try_adapting(self._terms.lora)
        await self._try_drawing()
        sessions = sum(rank.effective_max_running_requests_per_dp for rank in info.internal_states)
        tokens = info.max_total_num_tokens * info.parallelism.caches
        return Room(
            min(sessions, rollout.max_running_requests), min(tokens, rollout.kv_cache_tokens or tokens)
        )

    async def _try_drawing(self) -> None:
        """Once, at the first moment at which it may draw."""
        if self._has_been_tried or self.client.holds or self._terms.context_tokens < TRIAL_TOKENS:
            return
        terms = self._terms
        finders = [fault_in_drawing, *[fault_in_routes] * terms.records_routes]
        trials = [partial(find_fault, self.client, terms.shape.vocab_size) for find_fault in finders]
        if terms.eyes and terms.expects_images:
            trials.append(partial(fault_in_images, self.client, terms.eyes, terms.context_tokens))
        for trial in trials:
            if fault := await self._order(trial(), "drew no token", START_TIMEOUT_S):
                raise self._refusal(fault)
        self._has_been_tried = True

    async def _try_adapting(self, layout: AdapterLayout) -> None:
        trial = fault_in_adapting(self.client, self._load_probe, layout, self._terms.shape)
        if fault := await self._order(trial, "did not answer under an adapter", START_TIMEOUT_S):
            raise self._refusal(fault)
        await self._order(unload_adapters(self.client), "did not unload an adapter")

    async def _load_probe(self, matrices: Sequence[str]) -> None:
        name, self._has_taken_weights = self._terms.labels.probe, True
        folder = await self._call_mirror(folders.as_probe, self._terms.lora, name, matrices)
        try:
            await replace_adapter(self.client, name, folder)
        except ValueError as error:
            raise self._refusal(
                f"did not load an adapter like the run's. {error}\nIt must be able to read {folder}. "
                "If it cannot, set TMPDIR to a folder that it sees at the same path and as the same user."
            ) from error

    def _refusal(self, fault: str) -> InputError:
        return InputError(f"The SGLang server at {self.client.public.url} {fault}")

    async def _launch_mirror(self) -> None:
        if self._terms.transport == "disk-delta" or self._terms.lora:
            model = ModelConfig(path=self._terms.model.name, trust_remote_code=self._terms.model.trusts_code)
            launch = Launch(
                f"{mirror.__name__}:serve_mirror",
                model.model_dump_json(),
                self._log.with_stem(f"{self._log.stem}-mirror"),
                {TOKEN_VARIABLE: self._mirror_token, **threads_environment(self._threads)},
            )
            self._mirror = await self._launch(self._slot, launch)

    async def _close(self) -> None:
        if hasattr(self, "client"):
            await self.client.close()
        if self._mirror and self._has_taken_weights:
            with suppress(EngineLost, TimeoutError):  # Or its copy stays until the next mirror starts.
                await asyncio.wait_for(self._call_mirror(mirror.close), PARTING_TIMEOUT_S)
            self._mirror = None

    async def _check_health(self) -> None:
        """SGLang's `/health` draws a token, so it takes a second, and fails during a pause."""
        if self._next_health_check is None:
            await self._has_started.wait()
            self._next_health_check = 0.0
        elif time.monotonic() >= self._next_health_check:
            await self._check_label()
            if not self._orders:
                with suppress(ValueError):
                    await self.client.public.call("/server_info")  # Which its schedulers must answer.
            self._next_health_check = time.monotonic() + _HEALTH_INTERVAL_S

    async def _check_label(self) -> None:
        labels, foreign = self._terms.labels, self._foreign_label
        try:
            label = (await self.client.public.ask("/model_info", None, ModelInfo)).weight_version
        except ValueError as error:
            raise EngineLost(str(error)) from error
        if labels.version_of(label) is None and label not in (labels.pending, foreign):
            raise EngineLost(f"it was restarted, or another run took it: its weights are called {label!r}")

    @property
    def _update_timeout_s(self) -> float:
        """The first updates read and hash the whole model, as a start does."""
        return self._timeout_s if self._prover.proofs else START_TIMEOUT_S

    async def _load(self, version: int, folder: Path, witness: Witness) -> float:
        await self._stop()
        await self._read_folder(folder)
        return await self._go_on(version, witness)

    async def _take_adapter(self, version: int, write: Callable[..., Path], *source: object) -> float:
        name = self._terms.labels.of(version)
        writing = self._call_mirror(write, self._terms.lora, name, *source)
        folder = await self.within(writing, "had no adapter written")
        await self._stop()
        await self._order(replace_adapter(self.client, name, folder), "was reading the adapter")
        await self._order(self._flush(), "did not empty its cache")  # No request can match it any more.
        return await self._resume(version)

    async def _read_folder(self, folder: Path) -> None:
        body = {"model_path": str(folder), "flush_cache": False}
        reading = self.client.connection.call("/update_weights_from_disk", body)
        await self._order(reading, "was reading the weights", START_TIMEOUT_S)

    async def _stop(self) -> None:
        self._stopped_at, keeps = time.perf_counter(), self._terms.rollout.kv_on_update == "keep"
        await self._order(self.client.hold("update", "in_place" if keeps else "retract"), "did not pause")
        await self._claim(self._terms.labels.pending)

    async def _claim(self, label: str) -> None:
        if self._foreign_label is not None:
            await self._relabel(label)
            self._foreign_label = None

    async def _go_on(self, version: int, witness: Witness) -> float:
        await self._order(
            self._prover.prove(version, witness), "did not prove its weights", self._update_timeout_s
        )
        if self._terms.rollout.kv_on_update == "recompute":
            await self._order(self._flush(), "did not empty its cache")
        await self._relabel(self._terms.labels.of(version))
        return await self._resume(version)

    async def _resume(self, version: int) -> float:
        self.client.version, self._has_taken_weights = version, True
        await self._order(self.client.release("update"), "did not go on")
        paused_s = time.perf_counter() - self._stopped_at
        await self._try_drawing()
        return paused_s

    async def _flush(self) -> None:
        """It refuses while a pass is in flight. Its own `timeout` would wait for the paused requests too."""
        while True:
            with suppress(ValueError):
                await self.client.connection.call("/flush_cache", {})
                return
            await asyncio.sleep(RETRY_S)

    async def _relabel(self, label: str) -> None:
        await self._post("/update_weight_version", {"new_version": label, "abort_all_requests": False})

    async def _post(self, path: str, body: Json) -> None:
        await self._order(self.client.connection.call(path, body), f"did not answer {path}")

    async def _order(self, call: Coroutine[Any, Any, T], failing: str, timeout_s: float | None = None) -> T:
        self._orders += 1
        try:
            return await self.within(call, failing, timeout_s)
        finally:
            self._orders -= 1

    async def _call_mirror(self, function: Callable[..., T], *arguments: object) -> T:
        assert self._mirror
        try:
            result: T = await call_worker(self._mirror, self._mirror_token, Call(function, arguments))
        except Unreachable as error:
            raise EngineLost(f"its mirror of the weights was lost: {error}") from error
        return result
