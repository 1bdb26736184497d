"""Adapters for real SGLang servers, and whole models that compute the same."""

import functools
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from milepost.config import LoraConfig, RolloutConfig
from milepost.engines.sglang.attached import AttachedServer
from milepost.engines.sglang.lora.layout import AdapterLayout
from milepost.engines.sglang.terms import Terms
from milepost.models import Pretrained
from milepost.models.lora.layers import DOWN, UP
from milepost.models.lora.peft import write_adapter
from milepost.models.lora.targets import adapted
from milepost.runtime.machine import Machine
from milepost.runtime.workers import Slot
from milepost.weights.delta import Mirror
from tests.engines.contract import save_contract_model
from tests.support.sglang_servers import KEYS, Server, shared_model

RANK, ALPHA = 4, 6.0
OPTIONS = [
    *("--enable-lora", "--lora-backend", "torch_native", "--max-lora-rank", str(2 * RANK)),
    *("--lora-target-modules", "q_proj", "o_proj", "gate_proj", "down_proj"),
]
"""As a user might give them: with room for a higher rank, and naming one part of each fused product."""


@functools.cache
def adapter_server():
    """Tests in any file share it. None may change its own weights."""
    return Server(shared_model(), 30120, *OPTIONS).wait()


def adapters_on(real):
    return [model["id"] for model in real.call("/v1/models")[1]["data"] if model["parent"]]


def adapter_terms(model, targets=None, warn=print):
    pretrained = Pretrained(str(model))
    shape = adapted(pretrained, pretrained.architecture, LoraConfig(rank=RANK, alpha=ALPHA, targets=targets))
    layout = AdapterLayout.of(pretrained, shape)
    return Terms(pretrained, torch.float32, RolloutConfig(), "disk-delta", KEYS, warn, lora=layout)


class Drawn(NamedTuple):
    factors: dict[str, torch.Tensor]
    folder: Path
    merged: Path
    """The shared model with the adapter summed in, by none of Milepost's code."""


def draw_adapter(folder, layout, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = (pair for matrix in layout.trained for pair in layout.factor_shapes(matrix).items())
    factors = {name: 0.1 * torch.randn(shape, generator=generator) for name, shape in shapes}
    (folder / "adapter").mkdir(parents=True)
    write_adapter(factors, layout.adapter, "", folder / "adapter")
    weights = load_file(shared_model() / "model.safetensors")
    for matrix in layout.trained:
        update = ALPHA / RANK * factors[matrix + UP] @ factors[matrix + DOWN]
        weights[f"{matrix}.weight"] = weights[f"{matrix}.weight"] + update
    save_file(weights, save_contract_model(folder / "merged") / "model.safetensors", {"format": "pt"})
    return Drawn(factors, folder / "adapter", folder / "merged")


class QuickServer(AttachedServer):
    """Its mirror is in this process, since one of its own takes seconds to start."""

    def __init__(self, url, terms, relay=None):
        super().__init__(url, 0, terms, relay, Slot(Machine()), 1, Path("unused.log"))

    async def _launch_mirror(self):
        self.mirror = Mirror(self._terms.model)

    async def _call_mirror(self, function, *arguments):
        return function(self.mirror, *arguments)


@asynccontextmanager
async def opened(real, terms):
    async with QuickServer(real.url, terms) as server:
        await server.room()
        yield server
