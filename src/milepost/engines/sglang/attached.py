"""An SGLang server that someone else started. The run borrows it, and leaves it running."""

import asyncio
import ipaddress
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from milepost.engines.protocol import EngineLost
from milepost.engines.sglang.client import Relay, SglangClient
from milepost.engines.sglang.lora.loader import unload_adapters
from milepost.engines.sglang.proof import Prover
from milepost.engines.sglang.server import PARTING_TIMEOUT_S, SglangServer
from milepost.engines.sglang.terms import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, Terms
from milepost.engines.sglang.wire import ModelInfo, ServerInfo
from milepost.errors import InputError, RunError
from milepost.runtime.workers import Place, Slot
from milepost.weights.groups import UpdateGroup

RETURN_TIMEOUT_S = 600.0
"""How long each attempt waits for a server that was lost."""
_RETRY_S = 0.5


class AttachedServer(SglangServer):
    """Unless the run replaces its weights, it must hold `model.path` to the bit."""

    def __init__(
        self, url: str, wait_s: float, terms: Terms, relay: Relay | None, slot: Slot, threads: int, log: Path
    ) -> None:
        """A `wait_s` is for a server that this run has had before."""
        super().__init__(terms, relay, slot, threads, log)
        self._url, self._wait_s, self._host = url, wait_s, str(urlsplit(url).hostname)
        self._is_closed = False

    async def join_group(self, group: UpdateGroup, first_rank: int) -> None:
        if _is_loopback(group.address) and not _is_loopback(self._host):
            raise self._refusal(
                "cannot take a broadcast from a trainer that listens on loopback. If it runs on this "
                "machine, call it 127.0.0.1. "
                'If not, set cluster.address, or weights.transport to "disk-delta".'
            )
        await super().join_group(group, first_rank)

    def _refusal(self, fault: str) -> InputError:
        return InputError(f"sglang.urls: the server at {self._url} {fault}")

    async def _open(self) -> None:
        self.client = SglangClient(self._url, self._terms, self._relay)
        await self._launch_mirror()

    async def _find(self) -> ServerInfo:
        deadline = time.monotonic() + self._wait_s
        while True:
            try:
                info = await self.within(self._read_settings(), "did not answer")
                break
            except EngineLost as error:
                if time.monotonic() >= deadline:
                    raise self._refusal(f"does not answer. Start it, or correct the URL. {error}") from error
            await asyncio.sleep(_RETRY_S)
        # On this machine it may share the trainer's GPU, which NCCL refuses. Naming no GPU selects gloo.
        has_own_gpus = info.device == "cuda" and not _is_loopback(self._host)
        self.place = Place(self._host, tuple(map(str, range(info.tp_size * has_own_gpus))))
        return info

    async def _read_settings(self) -> ServerInfo:
        try:
            self._found = await self.client.public.ask("/model_info", None, ModelInfo)
            info = await self.client.public.ask("/server_info", None, ServerInfo)
        except (ValueError, RunError) as error:
            if "Unauthorized" in str(error):
                raise self._refusal(f"refused the key. Set {API_KEY_VARIABLE} to its --api-key.") from error
            raise self._refusal(
                f"is not SGLang 1.0. Give a server's own URL, and no router's. {error}"
            ) from error
        try:
            await self.client.connection.call("/weights_checker", {"action": "raw_checksum", "names": []})
        except ValueError as error:
            raise self._refusal(
                f"refused the admin key. Start it with {ADMIN_KEY_VARIABLE} set, and set the same here. "
                f"{error}"
            ) from error
        self._foreign_label = self._found.weight_version
        return info

    async def _check_model(self, prover: Prover) -> None:
        terms, found = self._terms, self._found
        was_used = terms.labels.is_anothers(found.weight_version)
        if was_used and self._wait_s:  # Taking it back would never end, if that run did the same.
            raise self._refusal("has been taken by another run. Give each run servers of its own.")
        if not (terms.replaces_weights and terms.labels.is_kin(found.weight_version)):
            try:
                differences = await prover.differences_from_start(thorough=not terms.replaces_weights)
            except ValueError:  # It lacks some of the parameters.
                raise self._holds_another("its parameters are others") from None
            if differences:
                raise self._holds_another(f"its {differences[0].name} differs")
            if not prover.is_complete and was_used and not found.weight_version.endswith("-0"):
                raise self._holds_another("its weights cannot be compared, and a run has updated them")
            if not prover.is_complete and found.model_path != terms.model.name:
                raise self._holds_another("its weights cannot be compared, and its path differs")
        if terms.lora:
            await self._claim(terms.labels.of(0))
            self.client.version = 0
        elif terms.transport:
            # A run that died in mid-update may have left it paused, and only an update may end that.
            self.client.holds.add("update")
        else:
            terms.labels.adopt(found.weight_version)
            self.client.version = 0
        await self.client.wake()

    def _holds_another(self, evidence: str) -> InputError:
        model, dtype = self._terms.model.name, self._terms.dtype_name
        return self._refusal(
            f"does not hold {model} in {dtype}: {evidence}. It says that it has {self._found.model_path}, at "
            f"version {self._found.weight_version!r}. Restart it with --model-path {model} --dtype {dtype}, "
            "or correct model.path."
        )

    async def _read_folder(self, folder: Path) -> None:
        try:
            await super()._read_folder(folder)
        except ValueError as error:
            raise ValueError(
                f"{error}\nThe server must be able to read {folder}, which this machine writes. "
                "Set TMPDIR to a folder that it sees at the same path and as the same user, "
                'or weights.transport to "broadcast".'
            ) from error

    async def _close(self) -> None:
        if hasattr(self, "client") and not self._is_closed:
            self._is_closed = True
            with suppress(EngineLost, TimeoutError):
                await asyncio.wait_for(self._tidy(), PARTING_TIMEOUT_S)
        await super()._close()

    async def _tidy(self) -> None:
        for name in self._groups:
            with suppress(ValueError):
                await self.client.connection.call("/destroy_weights_update_group", {"group_name": name})
        if self.is_lost:  # It may be another's by now.
            return
        holds = self.client.holds
        if "update" in holds and self._foreign_label is None and not self._terms.lora:
            self._terms.warn_once(f"{self._url} is left paused, because its last update did not complete.")
        elif holds - {"update"} or self._stopped_at:  # A last call to go on may have been cancelled.
            holds.clear()
            with suppress(ValueError):
                await self.client.wake()
        if self._terms.lora and self.client.version is not None:
            with suppress(ValueError):
                await unload_adapters(self.client)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
