"""Builds a site's engines."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from milepost.assembly.inputs import Inputs
from milepost.assembly.placement import Site
from milepost.config import Config, RolloutConfig
from milepost.engines.fleet import EmbeddedFleet, Fleet
from milepost.engines.http.serve import ServerSettings
from milepost.engines.native import NativeEngine, plan_cache_tokens
from milepost.engines.process import EngineProcess
from milepost.engines.router import Room
from milepost.engines.supervised import SupervisedFleet
from milepost.models import Decoder
from milepost.weights import open_transport


@dataclass(frozen=True)
class FleetBuilder:
    config: Config
    inputs: Inputs
    dtype: torch.dtype
    cache_bytes: dict[torch.device, int]
    threads: int
    load_model: Callable[[], Decoder]
    """For an engine in this process. One in its own process reads `model.path`."""
    logs: Path
    weights: Path
    warn: Callable[[str], None]

    def build(self, site: Site, name: str, most_episodes: int) -> Fleet:
        settings = [self._settings(device, most_episodes) for device in site.devices]
        if site.transport is None:
            engine = NativeEngine(self.load_model(), settings[0], self.inputs.pretrained.decode)
            return EmbeddedFleet(engine, Room(settings[0].max_running_requests, engine.cache_tokens))

        file_name = name.replace(" ", "-")
        launchers = [
            partial(
                EngineProcess,
                ServerSettings(model=self.config.model, rollout=rollout, gpu=device.index),
                self.threads,
                self.logs / f"{file_name}-{number}.log",
            )
            for number, (device, rollout) in enumerate(zip(site.devices, settings, strict=True))
        ]
        transport = open_transport(site.transport, self.weights / file_name)
        return SupervisedFleet(launchers, transport, name, self.warn)

    def _settings(self, device: torch.device, most_episodes: int) -> RolloutConfig:
        """With no more slots than this run can fill, since each costs cache memory and start-up time."""
        shape, rollout = self.inputs.architecture, self.config.rollout
        slots = min(rollout.max_running_requests, most_episodes)
        rollout = rollout.model_copy(
            update={"max_running_requests": slots, "max_context_tokens": shape.context_tokens}
        )
        tokens = plan_cache_tokens(shape, self.dtype, rollout, self.cache_bytes[device])
        return rollout.model_copy(update={"kv_cache_tokens": tokens})
