"""What all the servers of one fleet have in common."""

import dataclasses
import functools
import os
import secrets
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from milepost.config import RolloutConfig
from milepost.engines.sglang.images import eyes_of
from milepost.engines.sglang.labels import Labels, lineage_of
from milepost.engines.sglang.lora.layout import AdapterLayout
from milepost.engines.sglang.staging import Staging
from milepost.engines.sglang.witnesses import TrainerWitness, map_folder
from milepost.models import Pretrained
from milepost.weights import TransportName

ADMIN_KEY_VARIABLE, API_KEY_VARIABLE = "SGLANG_ADMIN_API_KEY", "SGLANG_API_KEY"


class Keys(NamedTuple):
    admin: str | None
    api: str | None
    """For generation, and for reading a server's settings."""

    @classmethod
    def random(cls) -> Self:
        return cls(secrets.token_hex(), secrets.token_hex())

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            *(os.environ.get(name, "").strip() or None for name in (ADMIN_KEY_VARIABLE, API_KEY_VARIABLE))
        )


class Terms:
    def __init__(
        self,
        model: Pretrained,
        dtype: torch.dtype,
        rollout: RolloutConfig,
        transport: TransportName | None,
        keys: Keys,
        warn: Callable[[str], None],
        records_routes: bool = False,
        expects_images: bool = False,
        lora: AdapterLayout | None = None,
        staging: Staging | None = None,
    ) -> None:
        self.model, self.dtype, self.rollout, self.transport, self.keys = (
            model,
            dtype,
            rollout,
            transport,
            keys,
        )
        self.records_routes = records_routes
        self.lora = lora
        """With one, the servers' own weights stay `model.path`, and each version is an adapter."""
        self.replaces_weights = bool(transport) and not lora
        self.pauses_abort = records_routes or bool(lora)
        """Whether a pause ends the requests under way, which are then carried on by new ones."""
        self.eyes, self.expects_images = eyes_of(model.architecture), expects_images
        """Whether the data has any. A tool may bring some all the same."""
        self.placeholders = self.eyes.vision.placeholders if self.eyes else ()
        self.dtype_name = str(dtype).removeprefix("torch.")
        self.context_tokens = model.context_limit(rollout.max_context_tokens)
        self.shape = dataclasses.replace(model.architecture, context_tokens=self.context_tokens)
        self.warn_once = functools.cache(warn)
        self.staging, self.is_packed = staging, bool(staging and staging.plan)
        self.trainer = TrainerWitness()

    @property
    def model_path(self) -> str:
        """What a server starts from."""
        return str(self.staging.start) if self.staging else self.model.name

    @functools.cached_property
    def starting_weights(self) -> dict[str, Tensor]:
        """On first use, so that a run is refused before it has staged a whole model."""
        if self.staging:
            staged = map_folder(self.staging.start)
            return {name: tensor for name, tensor in staged.items() if name not in self.model.untrained}
        with self.model.reading_weights():
            return dict(self.model.weights())

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels(lineage_of(self.starting_weights, self.dtype))
