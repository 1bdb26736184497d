"""Builds a site's fleet of SGLang servers."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from milepost.assembly.caches import fit_slots, server_cache_tokens
from milepost.assembly.inputs import Inputs
from milepost.assembly.layout import Site
from milepost.assembly.preflight import check_shared
from milepost.config import Config
from milepost.config.sglang import SglangConfig
from milepost.engines.sglang.attached import RETURN_TIMEOUT_S, AttachedServer
from milepost.engines.sglang.images import eyes_of
from milepost.engines.sglang.launched import LaunchedServer, server_options
from milepost.engines.sglang.lora.layout import AdapterLayout
from milepost.engines.sglang.lora.suitability import adapter_refusals
from milepost.engines.sglang.mixtures import misreadings
from milepost.engines.sglang.routed import Launcher, RoutedFleet
from milepost.engines.sglang.staging import Staging
from milepost.engines.sglang.suitability import conflicts
from milepost.engines.sglang.terms import Keys, Terms
from milepost.engines.supervised import SupervisedFleet
from milepost.errors import InputError
from milepost.runtime.machine import Machine
from milepost.runtime.workers import Slot
from milepost.sessions.prompts import Prompt
from milepost.weights import Transport


def runs_sglang(config: Config, site: Site) -> bool:
    """Beside attached servers, this machine may have no SGLang, so evaluation's own engines are native."""
    return config.rollout.backend == "sglang" and not (config.sglang.urls and site.slots)


def check_for_sglang(config: Config, inputs: Inputs, dtype: torch.dtype) -> None:
    """Refuses a model, images or an adapter that no server would run rightly. It loads no weights."""
    if config.rollout.backend != "sglang":
        return
    pretrained, shape = inputs.pretrained, inputs.architecture
    if shape.adapter:
        for refusal in adapter_refusals(AdapterLayout.of(pretrained, shape), shape, config.rollout):
            raise InputError(f"lora: SGLang {refusal}")
    if eyes := eyes_of(pretrained.architecture):
        for prompt in _pictured(inputs):
            eyes.check(prompt.tokens, prompt.images)
    limit = pretrained.context_limit(config.rollout.max_context_tokens)
    for misreading in misreadings(replace(pretrained.architecture, context_tokens=limit)):
        raise InputError(f"SGLang {misreading}")
    if not inputs.needs_staging and pretrained.renames_experts():
        raise InputError(
            "model.path was saved with save_original_format=False, and SGLang may skip its experts. "
            "Load it with transformers, and save it again without that."
        )
    if shape.quantisation and dtype != torch.bfloat16:
        raise InputError(
            f"This run would compute in {str(dtype).removeprefix('torch.')}, beside which SGLang takes no "
            'FP8. Set model.precision to "bf16" and rollout.precision to "fp8".'
        )


def _pictured(inputs: Inputs) -> list[Prompt]:
    return [prompt for prompts in inputs.prompts.values() for prompt in prompts if prompt.images]


@dataclass(frozen=True)
class SglangBuilder:
    config: Config
    inputs: Inputs
    dtype: torch.dtype
    cache_bytes: dict[Slot, int]
    threads: int
    log_of: Callable[[int | str], Path]
    warn: Callable[[str], None]
    staging: Staging | None

    def build(
        self, site: Site, name: str, most_episodes: int, open_transport: Callable[[], Transport | None]
    ) -> SupervisedFleet:
        terms = self._terms(site, most_episodes)
        with ExitStack() as stack:
            if self.staging:
                check_shared("weights.dir", self.staging.home, site.slots)
                stack.enter_context(self.staging)
            fleet = self._fleet(site, name, terms, open_transport)
            fleet.belongings.push(stack.pop_all())
        return fleet

    def _terms(self, site: Site, most_episodes: int) -> Terms:
        shape = self.inputs.architecture
        rollout = fit_slots(self.config.rollout, shape, most_episodes)
        keys = Keys.from_environment() if self.config.sglang.urls else Keys.random()
        # A fleet without a transport only evaluates.
        routes = self.inputs.sampling.records_routes and site.transport is not None
        return Terms(
            self.inputs.pretrained,
            self.dtype,
            rollout,
            site.transport,
            keys,
            self.warn,
            routes,
            bool(_pictured(self.inputs)),
            AdapterLayout.of(self.inputs.pretrained, shape) if shape.adapter else None,
            self.staging,
        )

    def _fleet(
        self, site: Site, name: str, terms: Terms, open_transport: Callable[[], Transport | None]
    ) -> SupervisedFleet:
        settings = self.config.sglang
        launchers = self._launchers(site, terms) or [
            self._attacher(url, terms, self.log_of(number)) for number, url in enumerate(settings.urls)
        ]
        fleet: SupervisedFleet
        if command := settings.router_command:
            fleet = RoutedFleet(
                launchers, open_transport(), name, self.warn, command, terms, self.log_of("router")
            )
        else:
            fleet = SupervisedFleet(
                [partial(each, None) for each in launchers], open_transport(), name, self.warn
            )
        fleet.starts_with_the_model = not (settings.urls and terms.replaces_weights)
        return fleet

    def _attacher(self, url: str, terms: Terms, log: Path) -> Launcher:
        """A server must be there at the start. Later on, it is waited for."""
        waits_s, here = itertools.chain([0.0], itertools.repeat(RETURN_TIMEOUT_S)), Slot(Machine())
        return lambda relay: AttachedServer(url, next(waits_s), terms, relay, here, self.threads, log)

    def _launchers(self, site: Site, terms: Terms) -> list[Launcher]:
        settings = self.config.sglang
        if self.config.eval and self.config.eval.mode == "dedicated" and not site.transport:
            settings = settings.without_speculation()  # A snapshot from disk would overwrite a draft model.
        speculation = next(iter(settings.options.get("speculative-algorithm", [])), None)
        for conflict in conflicts(settings.parallelism, speculation, terms):
            raise InputError(f"An SGLang server with these sglang.args {conflict}")
        return [
            partial(
                LaunchedServer,
                settings.command,
                server_options(settings, terms, bool(slot.gpus), self._cache_tokens(settings, terms, slot)),
                terms,
                slot=slot,
                threads=self.threads,
                log=self.log_of(number),
            )
            for number, slot in enumerate(site.slots)
        ]

    def _cache_tokens(self, settings: SglangConfig, terms: Terms, slot: Slot) -> int | None:
        shape, room_bytes = self.inputs.architecture, self.cache_bytes[slot]
        return server_cache_tokens(settings, shape, self.dtype, terms.rollout, slot, room_bytes)
