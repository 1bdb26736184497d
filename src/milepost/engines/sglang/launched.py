"""An SGLang server that the run starts, and ends."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from milepost.config.sglang import SglangConfig
from milepost.engines.http.client import url_of
from milepost.engines.protocol import EngineLost
from milepost.engines.sglang.client import Relay, SglangClient
from milepost.engines.sglang.entry import Command
from milepost.engines.sglang.fp8 import REWRITING
from milepost.engines.sglang.lora.suitability import adapter_options
from milepost.engines.sglang.mixtures import ROUTES_OPTION, SEPARATE_SHARED_OPTION
from milepost.engines.sglang.proof import Prover
from milepost.engines.sglang.server import SglangServer
from milepost.engines.sglang.terms import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, Terms
from milepost.engines.sglang.wire import ServerInfo
from milepost.runtime.workers import Launch, Slot, threads_environment

_SPARE_TOKENS = 256
"""SGLang keeps some of the context and the cache for itself: a few tokens, a page or two, and any drafts."""
_RETRY_S = 0.5


def server_options(config: SglangConfig, terms: Terms, on_gpus: bool, cache_tokens: int | None) -> list[str]:
    """Without `cache_tokens`, SGLang sizes its cache. The user's come last, and so prevail."""
    caches, context = config.parallelism.caches, terms.context_tokens + _SPARE_TOKENS
    running = math.ceil(terms.rollout.max_running_requests / caches) * config.parallelism.attention_data
    options = {
        "model-path": terms.model_path,
        "device": "cuda" if on_gpus else "cpu",
        "dtype": terms.dtype_name,
        "context-length": context,
        "max-running-requests": running,
        "max-total-tokens": cache_tokens and max(cache_tokens // caches, context),
        "weight-version": terms.labels.of(0),
        "log-level-http": "warning",
    }
    words = [word for name, value in options.items() if value for word in (f"--{name}", str(value))]
    has_shared_experts = terms.shape.mixture and terms.shape.mixture.shared_size
    switches = {
        "enable-memory-saver": on_gpus and terms.rollout.take_turns,
        "trust-remote-code": terms.model.trusts_code,
        ROUTES_OPTION: terms.records_routes,
        # Fused, they could not be proved.
        SEPARATE_SHARED_OPTION: has_shared_experts and "enforce-shared-experts-fusion" not in config.options,
    }
    words += terms.eyes.options if terms.eyes else []
    words += adapter_options(terms.lora, on_gpus) if terms.lora else []
    return [*words, *(f"--{name}" for name, is_on in switches.items() if is_on), *config.args]


class LaunchedServer(SglangServer):
    def __init__(
        self,
        program: Sequence[str],
        options: Sequence[str],
        terms: Terms,
        relay: Relay | None,
        slot: Slot,
        threads: int,
        log: Path,
    ) -> None:
        super().__init__(terms, relay, slot, threads, log)
        self._command = Command(
            program=list(program), options=list(options), key_link=log.with_suffix(".yaml")
        )

    async def _open(self) -> None:
        environment = {
            ADMIN_KEY_VARIABLE: str(self._terms.keys.admin),
            API_KEY_VARIABLE: str(self._terms.keys.api),
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # For the spare tokens, which stay unused.
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",  # It would leave the temperature out.
            "SGLANG_MEMORY_SAVER_CUDA_GRAPH": str(int(self._terms.rollout.take_turns)),  # Graphs sleep too.
            "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",  # The trainer may be on some of its GPUs.
            **threads_environment(self._threads),
        }
        entry = "milepost.engines.sglang.entry:become_sglang"
        worker = await self._launch(
            self._slot, Launch(entry, self._command.model_dump_json(), self._log, environment)
        )
        self.place, self.client = worker.place, SglangClient(url_of(worker), self._terms, self._relay)
        await self._launch_mirror()

    async def _find(self) -> ServerInfo:
        while True:
            with suppress(EngineLost):  # Its exit ends this wait.
                await self.client.public.call("/ready")
                break
            await asyncio.sleep(_RETRY_S)
        self._command.key_link.unlink(missing_ok=True)
        return await self.client.public.ask("/server_info", None, ServerInfo)

    async def _check_model(self, prover: Prover) -> None:
        """It has just read `model.path`, so this shows whether its layout is the one that we expect."""
        await (self._check_packed(prover) if self._terms.is_packed else self._check_plain(prover))
        self.client.version = 0

    async def _check_packed(self, prover: Prover) -> None:
        """No weaker proof will do: it would pass new codes that were loaded over rewritten ones."""
        try:
            differences = await prover.differences_from_start(thorough=True)
        except ValueError as error:
            raise self._refusal(f"lacks some of the FP8 model's tensors. {REWRITING}\n{error}") from error
        if differences:
            raise self._refusal(f"does not hold {differences[0].name} as it was given. {REWRITING}")

    async def _check_plain(self, prover: Prover) -> None:
        try:
            differences = await prover.differences_from_start(thorough=False)
        except ValueError as error:
            raise self._refusal(f"did not load model.path as it is. See sglang.args. {error}") from error
        for parameter in differences:
            if parameter.is_norm:
                raise self._refusal(
                    f"did not load model.path: its {parameter.name} differs. See sglang.args."
                )
        if differences:
            prover.weaken(f"it holds {differences[0].name} in a form of its own")
