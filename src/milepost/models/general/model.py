"""transformers' modules behind the face of a `Model`."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from milepost.kernels import Kernels
from milepost.models.general.architecture import GeneralArchitecture
from milepost.models.general.blueprint import blocks_of, body_name_of, drop_other_modalities, mixtures_of
from milepost.models.general.naming import state_of
from milepost.models.general.routers import Choosing, gate_of, router_of
from milepost.models.lora.layers import Site
from milepost.models.model import Model, Route, as_preferred
from milepost.models.network import Rows, give_storage
from milepost.models.vision import showing
from milepost.models.vision.processor import ImageProcessor
from milepost.models.vision.showing import Shown
from milepost.models.vision.tower import Sight, Tower

Mask = Tensor | Mapping[str, Tensor] | None
"""Which tokens are real, which pairs of them see each other, or the latter for each type of layer."""
Towers = Callable[[torch.dtype], Tower]
_NO_IMAGES = Shown()


class Passed(NamedTuple):
    hidden: Tensor
    """`[sequences, length, hidden]`"""
    cache: Any
    shifts: Tensor
    """On the CPU: what each sequence's images add to the positions of the tokens that follow it."""


class GeneralModel(Model):
    """It never drops anything out. A backward pass must come before the next forward pass."""

    architecture: GeneralArchitecture

    def __init__(
        self,
        architecture: GeneralArchitecture,
        rows: Mapping[str, Rows],
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
        allocate: bool = True,
        frozen_as: torch.dtype | None = None,
        towers: Towers | None = None,
    ) -> None:
        """A tower is none of its state: it is neither trained, nor sharded, nor sent to engines."""
        super().__init__(kernels, dtype, device, frozen_as)
        self.architecture, self._rows, self._towers = architecture, rows, towers
        self._tower = towers(dtype) if towers else None
        self.inner = inner = architecture.blueprint.hollow(dtype)
        drop_other_modalities(inner)
        self._route: Route = as_preferred
        self._recomputes, self._body_name = False, body_name_of(inner)
        self._arguments = inspect.signature(self._body.forward).parameters.keys()

        parts = [inner] if architecture.adapter else [m.get_submodule("experts") for m in self.mixtures()]
        frozen = {parameter for part in parts if frozen_as for parameter in part.parameters()}
        for parameter in inner.parameters():
            if parameter.is_floating_point():
                # One dtype, as FSDP needs, even where a module asks for fp32.
                parameter.data = parameter.data.to(frozen_as if parameter in frozen else dtype)
            parameter.requires_grad_(parameter.requires_grad and parameter not in frozen)
            if allocate:
                give_storage(parameter, torch.empty_like(parameter, device=device))
        for buffer in inner.buffers():
            give_storage(buffer, buffer.to(device, copy=True))
        for block in self.blocks():
            block.forward = partial(self._run_block, block.forward)
        for number, router in enumerate(map(router_of, self.mixtures())):
            router.forward = partial(self._run_router, number, router.forward)
        self._add_parts(device if allocate else torch.device("meta"))
        for low_rank in self.low_ranks():
            low_rank.wrap_owner()

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        mask: Mask = None,
        cache: Any = None,
        *,
        caches: bool = False,
        recompute: bool = False,
        route: Route = as_preferred,
        shown: Shown = _NO_IMAGES,
    ) -> Passed:
        """Takes `[sequences, length]` tokens and positions. `route` sees them as rows, in that order."""
        self._route, self._recomputes = route, recompute
        cache_name = "cache_params" if "cache_params" in self._arguments else "past_key_values"
        if cache_name == "cache_params" and cache is not None:
            mask = None  # A purely recurrent model's mask is of the new tokens alone.
        inputs = {"position_ids": positions, "attention_mask": mask, cache_name: cache}
        if isinstance(vision := self.architecture.vision, ImageProcessor):
            tokens = showing.only_as_text(tokens, shown, *vision.placeholders)
        shifts = torch.zeros(len(tokens), dtype=torch.long)
        if shown.images:
            assert self._tower
            sights = self._tower.look_at([placed.image for placed in shown.images])
            inputs |= self._inputs_for(sights, shown, tokens, positions)
            shifts = showing.shifts_after(sights, shown, tokens)
        known = {name: value for name, value in inputs.items() if name in self._arguments}
        outputs = self._body(input_ids=tokens, use_cache=caches, **known)
        return Passed(outputs[0], getattr(outputs, cache_name, None), shifts)

    def logits(self, hidden: Tensor) -> Tensor:
        """By the model's own last lines, which may scale or cap them, around a body that is done already."""
        head = copy.copy(self.inner)
        head._modules = {**head._modules, self._body_name: _DoneBody(self._body, hidden[None])}
        tokens = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
        logits: Tensor = type(head).forward(head, input_ids=tokens).logits[0]
        return logits.contiguous()

    @property
    def holds_attention_scores(self) -> bool:
        """Of every pair of tokens at once, for want of a fused kernel."""
        return bool(self.inner.config.get_text_config()._attn_implementation == "eager")

    def sites(self) -> Iterator[Site]:
        """The layers' linear modules. Stacked experts are none, and routers stay as in the own decoder."""
        inside = {module for block in self.blocks() for module in block.modules()}
        inside -= {part for m in self.mixtures() if (gate := gate_of(m)) for part in gate.modules()}
        for name, module in self.inner.named_modules():
            if module in inside and isinstance(module, nn.Linear | Conv1D):
                is_transposed = isinstance(module, Conv1D)
                rows, inputs = module.weight.T.shape if is_transposed else module.weight.shape
                yield Site(module, "low_rank", module.weight, inputs, {name: rows}, 0, is_transposed)

    def load_towers(self) -> None:
        if self._tower:
            self._tower.load()

    def blocks(self) -> Sequence[nn.Module]:
        return blocks_of(self.inner)

    def mixtures(self) -> Sequence[nn.Module]:
        return list(mixtures_of(self.inner).values()) if self.architecture.mixture else []

    @property
    def _body(self) -> nn.Module:
        body: nn.Module = self.inner.get_submodule(self._body_name)
        return body

    def _base_rows(self) -> Mapping[str, Rows]:
        return self._rows

    def _state(self) -> list[Tensor]:
        return state_of(self.inner)

    def _hollow(self, dtype: torch.dtype) -> Self:
        return type(self)(
            self.architecture,
            self._rows,
            self.kernels,
            dtype,
            self.device,
            False,
            self.frozen_as,
            self._towers,
        )

    def _inputs_for(
        self, sights: Sequence[Sight], shown: Shown, tokens: Tensor, positions: Tensor
    ) -> dict[str, Any]:
        """The model's own code puts the features in their places. It is only spared computing them."""
        features = showing.joined_features(sights, self.device)
        vars(self._body)["get_image_features"] = lambda *_, **__: features
        return {
            "pixel_values": torch.empty(1, device=self.device),
            "position_ids": showing.grid_positions(sights, shown, positions),
            **showing.per_token_inputs(sights, shown, tokens),
        }

    def _run_block(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._recomputes:
            return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
        return forward(*arguments, **keywords)

    def _run_router(self, number: int, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        assert self.architecture.mixture
        with Choosing(self.architecture.mixture, partial(self._route, number)):
            return forward(*arguments, **keywords)


class _DoneBody:
    """Stands in for a body, and for its outputs too: all but the hidden states are None."""

    def __init__(self, body: nn.Module | None, hidden: Tensor) -> None:
        self._body, self.last_hidden_state = body, hidden

    def __call__(self, *_: object, **__: object) -> "_DoneBody":
        return _DoneBody(None, self.last_hidden_state)

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> Any:
        part = None if self._body is None else getattr(self._body, name)
        return _DoneBody(part, self.last_hidden_state) if isinstance(part, PreTrainedModel) else part
