"""From a run's settings to its networks, in whichever process needs them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from safetensors import SafetensorError

from milepost.config import AlgorithmConfig, Config, DiffusionConfig, LoraConfig, ModelConfig
from milepost.diffusion.families import family_of
from milepost.diffusion.files import PipelineFiles
from milepost.diffusion.model import Design, FlowModel
from milepost.errors import InputError
from milepost.hardware import DTYPES
from milepost.models.lora.layers import Adapter
from milepost.models.lora.targets import check_targets
from milepost.models.network import NamedWeights


class FlowSettings(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    model: ModelConfig
    diffusion: DiffusionConfig
    algorithm: AlgorithmConfig
    lora: LoraConfig | None
    seed: int
    precision: Literal["bf16", "fp32"]
    """The driver's choice, since `auto` could mean another on each machine."""

    @classmethod
    def of(cls, config: Config, dtype: torch.dtype) -> Self:
        assert config.diffusion
        return cls(
            model=config.model,
            diffusion=config.diffusion,
            algorithm=config.algorithm,
            lora=config.lora,
            seed=config.run.seed,
            precision="bf16" if dtype == torch.bfloat16 else "fp32",
        )


class Blueprint:
    def __init__(self, settings: FlowSettings) -> None:
        """Raises InputError for whatever can be refused without weights."""
        self.settings, self.files = settings, PipelineFiles(settings.model.path)
        self.family, self.dtype = family_of(self.files, settings.diffusion), DTYPES[settings.precision]
        for key in ("steps", "eval_steps"):
            if steps := getattr(settings.diffusion, key):
                with np.errstate(all="ignore"):
                    if not self.family.schedule(steps).sigmas.isfinite().all():
                        raise InputError(f"diffusion.{key} is {steps}, too few for this scheduler. Raise it.")
        lora, guidance = settings.lora, settings.diffusion.guidance_under(settings.algorithm.name)
        adapter = Adapter(lora.rank, lora.alpha, lora.targets, settings.seed) if lora else None
        self.design = Design(self.family, self.dtype, adapter, settings.diffusion.keep_fp32, guidance)
        self.hollow = FlowModel(self.design, torch.device("cpu"))
        """For its names, shapes and dtypes."""
        self.hollow.check_kept_modules()
        if adapter:
            check_targets(self.hollow)

    def build(self, device: torch.device, trained_as: torch.dtype | None = None) -> FlowModel:
        model = FlowModel(self.design, device, trained_as).allocate()
        with self.reading_weights():
            model.load_weights(self.starting_weights())
        return model

    def starting_weights(self) -> NamedWeights:
        unused = self.hollow.body._keys_to_ignore_on_load_unexpected or ()
        read = (pair for pair in self.files.weights() if not any(re.search(key, pair[0]) for key in unused))
        return chain(read, self.hollow.starting_additions())

    @contextmanager
    def reading_weights(self, what: object = "transformer") -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError, SafetensorError) as error:
            raise self.files.refusal(f"its {what} is damaged, or does not fit its config: {error}") from error
