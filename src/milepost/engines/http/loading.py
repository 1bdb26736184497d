"""From a server's settings to its engine. Whatever can be refused is refused before any weights load."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from milepost import hardware
from milepost.config import LoraConfig, ModelConfig, RolloutConfig
from milepost.engines.native import NativeEngine, plan_cache_tokens
from milepost.engines.native.pages import PAGE_TOKENS, pages_for
from milepost.engines.native.runner import cache_bytes_per_token
from milepost.errors import InputError, RunError
from milepost.kernels import select_kernels
from milepost.models import Architecture, Model, NamedWeights, Pretrained
from milepost.models.lora.peft import read_adapter
from milepost.models.lora.targets import adapted
from milepost.models.quantisation.selection import quantised
from milepost.weights import TransportError
from milepost.weights.delta import Mirror

_GPU_CACHE_SHARE = 0.85
"""Of the memory that the weights leave. The rest is for a forward pass."""
_CPU_CACHE_BYTES = 2 * 2**30


class ServedModel:
    def __init__(self, model: ModelConfig, rollout: RolloutConfig, lora: LoraConfig | None = None) -> None:
        device = hardware.choose_device(model)
        dtype = hardware.choose_dtype(model, device)
        self.pretrained = Pretrained.of(model)
        context = self.pretrained.context_limit(rollout.max_context_tokens)
        shape = dataclasses.replace(self.pretrained.architecture, context_tokens=context)
        shape = adapted(self.pretrained, shape, lora)
        self.architecture = quantised(self.pretrained, shape, model, rollout.precision)
        self.max_running_requests = rollout.max_running_requests
        cache_tokens = _plan_cache(self.architecture, dtype, device, rollout)
        kernels = select_kernels(device, exact=model.exact_logprobs)
        try:
            self.decoder = self.pretrained.build_for_engine(self.architecture, kernels, dtype, device)
            config = rollout.model_copy(update={"kv_cache_tokens": cache_tokens})
            self.engine = NativeEngine(self.decoder, config, self.pretrained.decode, serving=True)
        except torch.OutOfMemoryError as error:
            raise RunError(
                "The GPU ran out of memory as the engine started. "
                f"Lower rollout.kv_cache_tokens or rollout.max_running_requests.\n{error}"
            ) from error

    @property
    def network(self) -> Model:
        return self.decoder

    async def stop(self, version: int) -> None:
        self.engine.begin_update(version)

    def open_mirror(self) -> Mirror:
        return Mirror(self.pretrained)

    def read_folder(self, folder: Path) -> NamedWeights:
        """As at the engine's start, the files may be in any precision."""
        if self.architecture.adapter:
            return _read_factors(folder, self.decoder.dtype)
        served, ours = self.decoder, self.pretrained.architecture
        try:
            pretrained = Pretrained(str(folder), self.pretrained.trusts_code, vision=ours.vision)
            # Weights of the right shapes would load under another RoPE too, and be a different model.
            theirs, keys = pretrained.architecture, [f.name for f in dataclasses.fields(ours) if f.compare]
            if differences := [key for key in keys if getattr(theirs, key, None) != getattr(ours, key)]:
                raise TransportError(f"{folder} differs from the served model in {', '.join(differences)}")
            _check_tower(pretrained.tower_weights, self.pretrained.tower_weights, served.dtype)
            staged = pretrained.build(served.architecture, served.kernels, served.dtype, torch.device("cpu"))
        except (InputError, OSError) as error:
            raise TransportError(str(error)) from error
        return staged.named_weights().items()

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = self.pretrained.tokenizer.encode(text, verbose=False)
        return tokens


def _read_factors(folder: Path, dtype: torch.dtype) -> NamedWeights:
    try:
        return [(name, factor.to(dtype)) for name, factor in read_adapter(folder).items()]
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise TransportError(f"{folder} holds no adapter that can be read: {error}") from error


def _check_tower(new: Mapping[str, Tensor], served: Mapping[str, Tensor], dtype: torch.dtype) -> None:
    for name, weight in served.items():
        if name in new and not torch.equal(new[name].to(dtype), weight.to(dtype)):
            raise TransportError(f"its {name} differs, and a vision tower is never updated. Serve it anew")


def _plan_cache(shape: Architecture, dtype: torch.dtype, device: torch.device, config: RolloutConfig) -> int:
    if config.kv_cache_tokens and config.kv_cache_tokens < shape.context_tokens:
        raise InputError(
            f"rollout.kv_cache_tokens is {config.kv_cache_tokens}, but one request may take "
            f"{shape.context_tokens}. Raise it, or lower rollout.max_context_tokens."
        )
    least_tokens = config.kv_cache_tokens or shape.context_tokens
    least_bytes = pages_for(least_tokens) * PAGE_TOKENS * cache_bytes_per_token(shape, dtype)
    weight_bytes, free_bytes = shape.engine_bytes(dtype), hardware.free_bytes(device)
    spare_bytes = free_bytes - weight_bytes
    if least_bytes > spare_bytes:
        setting = "rollout.kv_cache_tokens" if config.kv_cache_tokens else "rollout.max_context_tokens"
        raise InputError(
            f"The weights need {weight_bytes / 2**30:.1f} GiB and a cache of {least_tokens} tokens "
            f"{least_bytes / 2**30:.1f} GiB, but {device} has {free_bytes / 2**30:.1f} GiB free. "
            f"Lower {setting}, or free some memory."
        )
    if device.type == "cuda":
        room_bytes = int(spare_bytes * _GPU_CACHE_SHARE)
    else:
        room_bytes = min(_CPU_CACHE_BYTES, spare_bytes // 4)
    return plan_cache_tokens(shape, dtype, config, max(least_bytes, room_bytes))
