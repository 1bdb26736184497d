"""diffusers' transformer as a `Network`: the one definition that engines and trainers both compute with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from milepost.diffusion.families import Condition, Family
from milepost.diffusion.norm import HeadNorm
from milepost.errors import InputError
from milepost.models.lora.layers import Adapter, Site
from milepost.models.network import Network, Rows, give_storage

_META = torch.device("meta")
_OUTPUT = "proj_out"
"""Only reshaping follows it, so its result may stay in fp32."""


class Design(NamedTuple):
    family: Family
    dtype: torch.dtype
    """What it computes in."""
    adapter: Adapter | None = None
    keep_fp32: tuple[str, ...] = ()
    guidance: float = 1.0


class FlowModel(Network):
    """It has no storage until `allocate`."""

    def __init__(self, design: Design, device: torch.device, trained_as: torch.dtype | None = None) -> None:
        """With another dtype for what is trained, it only holds weights, and cannot compute."""
        super().__init__(trained_as or design.dtype, device)
        self.design, self.body = design, _hollow_transformer(design.family, device)
        self._saved_buffers = [name for name, buffer in self.body.named_buffers() if buffer.is_meta]
        self._add_adapter(_META)
        for low_rank in self.low_ranks():
            low_rank.wrap_owner()
        # Its makers' own, around which its code converts by itself.
        native = tuple(self.body._keep_in_fp32_modules or ())
        for name, tensor in self.body.state_dict(keep_vars=True).items():
            usual = self.dtype if tensor.requires_grad else design.dtype
            dtype = torch.float32 if _is_within(name, (*native, *design.keep_fp32)) else usual
            give_storage(tensor, torch.empty_like(tensor, dtype=dtype, device=_META))
        for name, module in _outermost(self.body, design.keep_fp32):
            if design.dtype != torch.float32 and not _is_within(name, native):
                result = torch.float32 if name == _OUTPUT else design.dtype
                module.forward = partial(_in_fp32, module.forward, result)

    @property
    def adapter(self) -> Adapter | None:
        return self.design.adapter

    def allocate(self) -> Self:
        for tensor in self.tensors():
            give_storage(tensor, torch.empty_like(tensor, device=self.device))
        return self

    def forward(
        self, latents: Tensor, timesteps: Tensor, prompts: Condition, negative: Condition | None = None
    ) -> Tensor:
        """The velocity in fp32, guided if there is a `negative`. A single prompt serves all the samples."""
        family, samples = self.design.family, len(latents)
        predict, latents = partial(family.predict, self.body), latents.to(self.dtype)
        prompts = self._for_each(prompts, samples)
        if negative is None:
            return predict(latents, timesteps, prompts).float().contiguous()
        negative = self._for_each(negative, samples)
        if family.pads_prompts:
            both = {name: torch.cat([own, negative[name]]) for name, own in prompts.items()}
            velocities = predict(torch.cat([latents, latents]), timesteps.repeat(2), both).chunk(2)
        else:
            velocities = tuple(predict(latents, timesteps, own) for own in (prompts, negative))
        plain, away = (velocity.float().contiguous() for velocity in velocities)
        return family.guide(plain, away, self.design.guidance).contiguous()

    def blocks(self) -> Sequence[nn.Module]:
        return [
            module for module in self.body.modules() if type(module).__name__ in self.body._no_split_modules
        ]

    def units(self) -> Sequence[tuple[nn.Module, torch.dtype]]:
        return list(_units(self.body, self.dtype, {self.body, *self.blocks()}))

    def sites(self) -> Iterator[Site]:
        inner = {module for block in self.blocks() for module in block.modules()}
        for name, module in self.body.named_modules():
            if isinstance(module, nn.Linear) and module in inner:
                yield Site(module, "low_rank", module.weight, module.in_features, {name: module.out_features})

    def check_kept_modules(self) -> None:
        for part in self.design.keep_fp32:
            if not any(_outermost(self.body, [part])):
                names = ", ".join(name for name, own in self.body.named_children() if any(_parameters(own)))
                raise InputError(
                    f'diffusion.keep_fp32 holds "{part}", which is no module of this model. Give whole '
                    f"parts of a module's name, such as {names}."
                )

    def _state(self) -> list[Tensor]:
        return [*self.body.parameters(), *map(self.body.get_buffer, self._saved_buffers)]

    def _base_rows(self) -> Mapping[str, Rows]:
        numbers = {id(tensor): number for number, tensor in enumerate(self.tensors())}
        state = self.body.state_dict(keep_vars=True).items()
        return {name: Rows(numbers[id(own)], 0, len(own)) for name, own in state if ".low_rank." not in name}

    def _hollow(self, dtype: torch.dtype) -> Self:
        return type(self)(self.design, self.device, dtype)

    def _for_each(self, prompts: Condition, samples: int) -> Condition:
        """Always laid out alike, since a product's bits may depend on that."""
        cast = {name: own.to(self.dtype) if own.is_floating_point() else own for name, own in prompts.items()}
        return {name: own.expand(samples, *own.shape[1:]).contiguous() for name, own in cast.items()}


def _hollow_transformer(family: Family, device: torch.device) -> Any:
    """With the constants that no file holds, such as RoPE's tables."""
    from accelerate import init_empty_weights
    from diffusers.models.normalization import RMSNorm

    with _META:
        body = family.new_transformer()
    saved = body.state_dict().keys()
    loose = (value for module in body.modules() for value in vars(module).values())
    if any(name not in saved for name, _ in body.named_buffers()) or any(
        isinstance(v, Tensor) for v in loose
    ):
        with init_empty_weights(include_buffers=False):
            body = family.new_transformer()
    for name, buffer in body.named_buffers():
        give_storage(buffer, buffer.to(_META if name in saved else device, copy=True))
    for name, module in list(body.named_modules()):
        if type(module) is RMSNorm and module.weight is not None and module.bias is None:
            body.set_submodule(name, HeadNorm(module.weight, module.eps, device))
    return body.eval()


def _is_within(name: str, parts: Sequence[str]) -> bool:
    return any(f".{part}." in f".{name}." for part in parts)


def _parameters(module: nn.Module, recurse: bool = True) -> Iterator[torch.dtype]:
    return (parameter.dtype for parameter in module.parameters(recurse))


def _outermost(module: nn.Module, parts: Sequence[str], prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Of the modules with weights that `parts` name."""
    for name, child in module.named_children():
        if _is_within(prefix + name, parts) and not isinstance(child, nn.ModuleList):
            yield from [(prefix + name, child)] * any(_parameters(child))
        elif name != "low_rank":
            yield from _outermost(child, parts, f"{prefix}{name}.")


def _in_fp32(forward: Callable[..., Any], result: torch.dtype, /, *arguments: Any, **keywords: Any) -> Any:
    def cast(dtype: torch.dtype, values: Any) -> Any:
        return tree_map_only(Tensor, lambda own: own.to(dtype) if own.is_floating_point() else own, values)

    return cast(result, forward(*cast(torch.float32, arguments), **cast(torch.float32, keywords)))


def _units(
    module: nn.Module, outer: torch.dtype, whole: set[nn.Module]
) -> Iterator[tuple[nn.Module, torch.dtype]]:
    """Those that are `whole`, and any whose weights have another dtype than those around it."""
    dtypes = set(_parameters(module, recurse=False)) or set(_parameters(module))
    own = dtypes.pop() if len(dtypes) == 1 and not isinstance(module, nn.ModuleList) else outer
    for child in module.children():
        yield from _units(child, own, whole)
    if own != outer or module in whole:
        yield module, own
