"""Builds a site's engines."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from milepost.assembly.fleets import log_of, transport_of
from milepost.assembly.layout import Site
from milepost.config import Config
from milepost.diffusion.blueprint import Blueprint
from milepost.diffusion.coders import Coders
from milepost.diffusion.engine.engine import ROOM, FlowEngine
from milepost.diffusion.engine.process import FlowProcess
from milepost.diffusion.model import FlowModel
from milepost.engines.fleet import EmbeddedFleet, Fleet
from milepost.engines.supervised import SupervisedFleet


@dataclass(frozen=True)
class FleetBuilder:
    config: Config
    blueprint: Blueprint
    threads: int
    load_model: Callable[[], FlowModel]
    """For an engine in this process. One in its own process reads `model.path`."""
    logs: Path
    weights: Path
    warn: Callable[[str], None]

    def build(self, site: Site, name: str) -> Fleet:
        settings, timeout_s = self.blueprint.settings, self.config.rollout.engine_timeout_s
        if site.embedded:
            model = self.load_model()
            return EmbeddedFleet(FlowEngine(model, Coders(self.blueprint, model.device), settings), ROOM)
        launchers = [
            partial(FlowProcess, settings, timeout_s, slot, self.threads, log_of(self.logs, name, number))
            for number, slot in enumerate(site.slots)
        ]
        return SupervisedFleet(launchers, transport_of(site, self.config, self.weights), name, self.warn)
