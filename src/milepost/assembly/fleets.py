"""Builds a site's engines."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from milepost.assembly.caches import fit_settings
from milepost.assembly.inputs import Inputs
from milepost.assembly.layout import Site
from milepost.assembly.sglang import SglangBuilder, runs_sglang
from milepost.config import Config, RolloutConfig
from milepost.engines.fleet import EmbeddedFleet, Fleet
from milepost.engines.http.serve import ServerSettings
from milepost.engines.native import NativeEngine
from milepost.engines.process import EngineProcess
from milepost.engines.router import Room
from milepost.engines.sglang.staging import Staging
from milepost.engines.supervised import SupervisedFleet
from milepost.models import Model
from milepost.runtime.workers import Slot
from milepost.weights import Transport, open_transport


@dataclass(frozen=True)
class FleetBuilder:
    config: Config
    inputs: Inputs
    dtype: torch.dtype
    cache_bytes: dict[Slot, int]
    threads: int
    load_model: Callable[[], Model]
    """For an engine in this process. One in its own process reads `model.path`."""
    logs: Path
    weights: Path
    warn: Callable[[str], None]
    trainer_busy_s: Callable[[], float | None] = lambda: None

    def build(self, site: Site, name: str, most_episodes: int) -> Fleet:
        if not site.embedded:
            return self.supervise(site, name, most_episodes)
        settings = self._settings(site.slots[0], most_episodes)
        engine = NativeEngine(
            self.load_model(), settings, self.inputs.pretrained.decode, trainer_busy_s=self.trainer_busy_s
        )
        return EmbeddedFleet(engine, Room(settings.max_running_requests, engine.cache_tokens))

    def supervise(self, site: Site, name: str, most_episodes: int) -> SupervisedFleet:
        if runs_sglang(self.config, site):
            logs = partial(log_of, self.logs, name)
            builder = SglangBuilder(
                self.config,
                self.inputs,
                self.dtype,
                self.cache_bytes,
                self.threads,
                logs,
                self.warn,
                self._staging,
            )
            return builder.build(
                site, name, most_episodes, partial(transport_of, site, self.config, self.weights)
            )
        launchers = [
            partial(
                EngineProcess,
                ServerSettings(
                    model=self.config.model,
                    rollout=self._settings(slot, most_episodes),
                    lora=self.config.lora,
                ),
                slot,
                self.threads,
                log_of(self.logs, name, number),
            )
            for number, slot in enumerate(site.slots)
        ]
        return SupervisedFleet(launchers, transport_of(site, self.config, self.weights), name, self.warn)

    @cached_property
    def _staging(self) -> Staging | None:
        if not self.inputs.needs_staging:
            return None
        plan = self.inputs.architecture.quantisation
        return Staging(self.inputs.pretrained, plan, self.dtype, self.weights)

    def _settings(self, slot: Slot, most_episodes: int) -> RolloutConfig:
        shape, room_bytes = self.inputs.architecture, self.cache_bytes[slot]
        return fit_settings(self.config.rollout, shape, self.dtype, room_bytes, most_episodes)


def log_of(logs: Path, name: str, number: int | str) -> Path:
    return logs / f"{name.replace(' ', '-')}-{number}.log"


def transport_of(site: Site, config: Config, folder: Path) -> Transport | None:
    if not site.transport:
        return None
    return open_transport(
        site.transport, folder, config.weights.bucket_mib * 2**20, config.rollout.engine_timeout_s
    )
