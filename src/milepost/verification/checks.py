"""The checks that need weights. Each returns what it found, or raises."""

import asyncio
import dataclasses
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.core_model_loading import revert_weight_conversion

from milepost.config import RolloutConfig, TrainConfig
from milepost.engines.native import NativeEngine
from milepost.kernels import select_kernels
from milepost.models import Decoder, Pretrained, TokenScores
from milepost.models.general.architecture import GeneralArchitecture
from milepost.models.general.model import GeneralModel
from milepost.models.vision.processor import ImageProcessor, NoImages
from milepost.trace import Trace
from milepost.trainers import DeviceTrainer
from milepost.verification.draws import (
    REPLY_TOKENS,
    Draws,
    image_prompts,
    logprobs_of,
    text_prompts,
    trace_of,
)
from milepost.verification.report import Skipped

BYTES_PER_PARAMETER = 32
"""In fp32: the trainer's state, the engine's copy, and transformers' model with its gradients."""
_TOLERANCE = 2e-3
"""Of a log-probability. Rounding in fp32 stays far below it."""
_NEAR_TIES = 0.01
"""The share of a router's choices that rounding may tip."""
_CONTEXT_TOKENS = 128


class Checks:
    """They run in the order of `all`, since the last ones change the weights."""

    def __init__(self, pretrained: Pretrained, device: torch.device, scratch: Path) -> None:
        self._pretrained, self._device, self._scratch = pretrained, device, scratch
        context = min(pretrained.architecture.context_tokens, _CONTEXT_TOKENS)
        vision = pretrained.architecture.vision
        pictured = image_prompts(vision) if isinstance(vision, ImageProcessor) else []
        longest = max([context, *(len(prompt.tokens) + REPLY_TOKENS for prompt in pictured)])
        self._shape = shape = dataclasses.replace(pretrained.architecture, context_tokens=longest)
        self._model = model = pretrained.build(shape, select_kernels(device), torch.float32, device)
        config = TrainConfig(lr=1e-4, warmup_steps=0, tokens_per_microbatch=4 * longest)
        self._trainer = DeviceTrainer(model, torch.float32, config, 1, untrained=pretrained.untrained)
        self._engine = NativeEngine(model.copy(), RolloutConfig(max_running_requests=8), pretrained.decode)
        self._own_tolerance = 0.0 if isinstance(model, Decoder) else _TOLERANCE

        self._text = Draws(
            self._engine, shape, text_prompts(dataclasses.replace(shape, context_tokens=context))
        )
        self._pictured = Draws(self._engine, shape, pictured)

    def all(self) -> dict[str, Callable[[], str]]:
        return {
            "finite weights": self._finite,
            "logits against transformers": partial(self._logits, self._text),
            "gradient against transformers": partial(self._gradient, self._text),
            "batch invariance": partial(self._batch_invariance, self._text),
            "trainer, prefill and decode": partial(self._three_ways, self._text),
            "isolation under packing": partial(self._isolation, self._text),
            "images": self._images,
            "routing replay": self._routing,
            "weight update": self._update,
            "export and reload": self._export,
        }

    def _finite(self) -> str:
        for name, weight in (weights := self._model.named_weights()).items():
            if not weight.isfinite().all():
                raise ValueError(f"{name} holds NaN or infinity")
        return f"all {len(weights)}"

    def _logits(self, draws: Draws, folder: str | None = None) -> str:
        with torch.no_grad():
            theirs = draws.scored_by(self._load_reference(folder or self._pretrained.name))
        return _compare(self._trainer.forward(draws.traces).logprobs, theirs, _TOLERANCE)

    def _gradient(self, draws: Draws) -> str:
        reference = self._load_reference(self._pretrained.name)
        if isinstance(self._model, Decoder):  # It trains the padding token's embedding like any other.
            reference.get_input_embeddings().padding_idx = None
        else:  # A vision tower is not trained.
            known = {
                name
                for name, _ in self._model.get_submodule("inner").named_parameters(remove_duplicate=False)
            }
            for name, weight in reference.named_parameters():
                weight.requires_grad_(weight.requires_grad and name in known)
        draws.scored_by(reference).sum().backward()
        theirs = {
            name: weight.grad for name, weight in reference.named_parameters() if weight.grad is not None
        }
        gradients = self._gradients(draws.traces)
        if isinstance(self._model, GeneralModel):
            names = (name for name, weight in self._model.inner.named_parameters() if weight.requires_grad)
            ours = dict(zip(names, gradients, strict=True))
        else:
            if self._pretrained.is_fp8:  # Undoing how it was loaded would quantise the gradients.
                reference._weight_conversions = None
            ours, theirs = self._model.named_views(gradients), revert_weight_conversion(reference, theirs)
        # Some gradients are rounding alone, such as that of a bias on the keys.
        floor = _TOLERANCE * torch.nn.utils.get_total_norm(theirs.values())
        error, name = max(
            (
                ((own - (their := theirs.get(name, 0 * own))).norm() / (their.norm() + floor))
                .nan_to_num(1)
                .item(),
                name,
            )
            for name, own in ours.items()
        )
        if error > _TOLERANCE:
            raise ValueError(f"that of {name} is off by {error:.1e} of its size")
        return f"every weight's is within {error:.1e}"

    def _batch_invariance(self, draws: Draws) -> str:
        alone = [draws.generate([request])[0] for request in draws.requests]
        if any(not np.array_equal(a.tokens, b.tokens) for a, b in zip(alone, draws.replies, strict=True)):
            raise ValueError("a reply depends on what it is drawn beside")
        return _compare(logprobs_of(alone), logprobs_of(draws.replies), self._own_tolerance)

    def _three_ways(self, draws: Draws) -> str:
        trained = self._trainer.forward_backward(draws.traces, _total, {}).scores.logprobs
        others = torch.cat([logprobs_of(draws.replies), draws.prefilled()])
        return _compare(trained.repeat(2), others, self._own_tolerance)

    def _isolation(self, draws: Draws) -> str:
        alone = torch.cat([self._trainer.forward([trace]).logprobs for trace in draws.traces])
        finding = _compare(self._trainer.forward(draws.traces).logprobs, alone, self._own_tolerance)
        return f"{finding}, as {'trees that share prefixes' if self._shape.packs_trees else 'padded rows'}"

    def _images(self) -> str:
        if isinstance(vision := self._shape.vision, NoImages):
            raise (ValueError if vision.has_failed else Skipped)(vision.reason)
        draws, finding = self._pictured, self._logits(self._pictured)
        for check in (self._gradient, self._batch_invariance, self._three_ways, self._isolation):
            check(draws)
        if (draws.prefilled(draws.prompts[::-1]) - logprobs_of(draws.replies)).abs().max() <= _TOLERANCE:
            raise ValueError("another image changes nothing")
        return f"all of the above, with logits {finding}; another image gives others"

    def _routing(self) -> str:
        if isinstance(self._shape, GeneralArchitecture) and self._shape.has_hidden_routers:
            raise Skipped("its routers cannot be replayed, so the trainer chooses its own experts")
        if not (mixture := self._shape.mixture):
            raise Skipped("it has no experts")
        counts = self._trainer.forward_backward(self._text.traces, _total, {}).routing
        assert counts
        if counts.overruled > (_NEAR_TIES if self._own_tolerance else 0) * counts.replayed:
            raise ValueError("the engine reports other experts than the trainer chooses")

        shifted = [
            dataclasses.replace(
                reply, routes=((np.int32(1) + reply.routes) % mixture.experts).astype(mixture.route_dtype)
            )
            for reply in self._text.replies
            if reply.routes is not None
        ]
        traces = list(map(trace_of, self._text.requests, shifted))
        if (self._trainer.forward(traces).logprobs - logprobs_of(shifted)).abs().max() <= _TOLERANCE:
            raise ValueError("replaying other experts changes nothing")
        gradients = dict(zip(self._model.trained(), self._gradients(traces), strict=True))
        for module in self._model.mixtures():
            routers = (p for name, p in module.named_parameters() if re.match(r"router|gate\.", name))
            if not any(gradients[router].any() for router in routers):
                raise ValueError("a router gets no gradient")
        return f"{int(counts.overruled)} of {int(counts.replayed)} choices overruled, and every router learns"

    def _update(self) -> str:
        self._gradients(self._text.traces)
        self._trainer.step(1)
        asyncio.run(self._engine.update_weights(1, self._trainer.weights()))
        if (self._text.prefilled() - logprobs_of(self._text.replies)).abs().max() <= _TOLERANCE:
            raise ValueError("the engine scores as it did before the update")
        self._text.forget()
        self._pictured.forget()
        return _compare(
            self._trainer.forward(self._text.traces).logprobs,
            logprobs_of(self._text.replies),
            self._own_tolerance,
        )

    def _export(self) -> str:
        (folder := self._scratch / "export").mkdir()
        self._pretrained.write_description(self._pretrained.stop_tokens, torch.float32, folder)
        self._trainer.snapshot(whole_state=False, copy=False).write(folder)
        return self._logits(self._pictured if self._pictured.prompts else self._text, str(folder))

    def _gradients(self, traces: list[Trace]) -> list[Tensor]:
        torch._foreach_zero_(self._trainer.optimizer.gradients)
        self._trainer.forward_backward(traces, _total, {})
        return self._trainer.optimizer.gradients

    def _load_reference(self, name: str) -> Any:
        shape = self._shape
        loader = shape.blueprint.loader if isinstance(shape, GeneralArchitecture) else AutoModelForCausalLM
        is_fp8 = self._pretrained.is_fp8 and name == self._pretrained.name
        unpacking = {"quantization_config": FineGrainedFP8Config(dequantize=True)} if is_fp8 else {}
        loaded: Any = loader.from_pretrained(
            name,
            dtype=torch.float32,
            trust_remote_code=self._pretrained.trusts_code,
            output_loading_info=True,
            attn_implementation="eager",
            **unpacking,
        )
        reference, report = loaded
        if unfit := report["missing_keys"] | (report["unexpected_keys"] - self._pretrained.untrained.keys()):
            raise ValueError(f"transformers misses or does not know the weight {min(unfit)}")
        return reference.to(self._device)


def _total(scores: TokenScores, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {"loss": scores.logprobs.sum()}


def _compare(ours: Tensor, theirs: Tensor, tolerance: float) -> str:
    gap = (ours - theirs).abs().max().item()
    if not gap <= tolerance:
        raise ValueError(f"log-probabilities differ by up to {gap:.1e}")
    return f"within {gap:.1e}" if gap else "bit-equal"
