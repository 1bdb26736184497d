"""What optimizers, checkpoints and transports know of a network: its state, under Hugging Face's names."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from milepost.models.lora.layers import DOWN, Adapter, LowRank, Site, starting_down

NamedWeights = Iterable[tuple[str, Tensor]]
"""Weights under their Hugging Face names."""


class Rows(NamedTuple):
    tensor: int
    """Its number in `tensors()`."""
    start: int
    end: int
    axes: int = 1
    """So many of the tensor's first axes count as one, of rows. It is the same for all its weights."""

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, self.axes - 1)[self.start : self.end]


class Network(nn.Module, ABC):
    """Its weights have no values until `load_weights`."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.dtype, self.device = dtype, device

    @property
    @abstractmethod
    def adapter(self) -> Adapter | None: ...

    @cached_property
    def named_rows(self) -> Mapping[str, Rows]:
        """Where each of Hugging Face's weights lies, and what is added. Tied weights have one name."""
        return {**self._base_rows(), **self._added_rows}

    @property
    def published_rows(self) -> Mapping[str, Rows]:
        """Of the weights that make a version, which engines are sent and checkpoints hold."""
        return self._added_rows if self.adapter else self.named_rows

    @abstractmethod
    def sites(self) -> Iterator[Site]:
        """Every product that could take an adapter."""

    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """The layers, each of which needs only its own weights while it runs."""

    @abstractmethod
    def _base_rows(self) -> Mapping[str, Rows]: ...

    @abstractmethod
    def _state(self) -> list[Tensor]:
        """Parameters, and then the buffers that files hold."""

    @abstractmethod
    def _hollow(self, dtype: torch.dtype) -> Self:
        """One like this, without storage."""

    def mixtures(self) -> Sequence[nn.Module]:
        """The modules whose `experts` hold the routed experts, and nothing else."""
        return ()

    def units(self) -> Sequence[tuple[nn.Module, torch.dtype]]:
        """Modules that are gathered whole, inner ones first, each with what its other weights compute in."""
        return [(block, self.dtype) for block in self.blocks()]

    def tensors(self) -> list[Tensor]:
        """All of its state. What is added comes last, so that the base's numbers do not depend on it."""
        added: list[Tensor] = [factor for low_rank in self.low_ranks() for factor in low_rank.parameters()]
        added += self._further_weights().values()
        identities = set(map(id, added))
        return [tensor for tensor in self._state() if id(tensor) not in identities] + added

    def low_ranks(self) -> list[LowRank]:
        modules = self.modules() if self.adapter else ()
        return [module for module in modules if isinstance(module, LowRank)]

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        for low_rank in (low_ranks := self.low_ranks()):
            low_rank.is_on = False
        try:
            yield
        finally:
            for low_rank in low_ranks:
                low_rank.is_on = True

    def trained(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors() if tensor.requires_grad]

    def named_weights(self) -> dict[str, Tensor]:
        """Views of all its tensors under Hugging Face's names."""
        return self._whole_views(self.named_rows)

    def published_weights(self) -> dict[str, Tensor]:
        return self._whole_views(self.published_rows)

    def starting_additions(self) -> Iterator[tuple[str, Tensor]]:
        """The weights that no file holds, before training: any adapter's, and any value head."""
        adapter = self.adapter
        for name, weight in self._whole_views(self._added_rows).items():
            if adapter and name.endswith(DOWN):
                yield name, starting_down(name, weight.shape, adapter.seed)
            else:
                yield name, torch.zeros(weight.shape)

    def named_views(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """Likewise, of other tensors with the shapes and order of `trained()`."""
        numbers = [number for number, tensor in enumerate(self.tensors()) if tensor.requires_grad]
        return _views(self.named_rows, dict(zip(numbers, tensors, strict=True)))

    def load_weights(self, weights: NamedWeights) -> None:
        copy_weights(weights, self.named_weights())

    def copy(self, dtype: torch.dtype | None = None) -> Self:
        """Frozen parameters are shared."""
        copy = self._hollow(dtype or self.dtype)
        for ours, theirs in zip(self.tensors(), copy.tensors(), strict=True):
            is_frozen = isinstance(ours, nn.Parameter) and not ours.requires_grad
            give_storage(theirs, ours.detach().to(theirs.dtype, copy=not is_frozen))
        return copy

    def _further_weights(self) -> dict[str, Tensor]:
        """Those that no file holds, besides an adapter's. They start as zeros."""
        return {}

    def _add_adapter(self, storage: torch.device) -> None:
        if adapter := self.adapter:
            self.requires_grad_(False)
            for site in list(self.sites()):
                if any(adapter.covers(site.module_of(name)) for name in site.outputs):
                    low_rank = LowRank(site, adapter, self.dtype, storage, self.device)
                    setattr(site.owner, site.attribute, low_rank)

    @cached_property
    def _added_rows(self) -> Mapping[str, Rows]:
        numbers = {id(tensor): number for number, tensor in enumerate(self.tensors())}
        parts = [part for low_rank in self.low_ranks() for part in low_rank.named_parts()]
        parts += [(name, tensor, 0, len(tensor)) for name, tensor in self._further_weights().items()]
        return {name: Rows(numbers[id(tensor)], start, end) for name, tensor, start, end in parts}

    def _whole_views(self, places: Mapping[str, Rows]) -> dict[str, Tensor]:
        return _views(places, {number: tensor.detach() for number, tensor in enumerate(self.tensors())})


def _views(places: Mapping[str, Rows], tensors: Mapping[int, Tensor]) -> dict[str, Tensor]:
    return {name: rows.of(tensors[rows.tensor]) for name, rows in places.items() if rows.tensor in tensors}


def give_storage(tensor: Tensor, values: Tensor) -> None:
    """In place, so that whatever is tied to the tensor stays so."""
    is_parameter = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad) if is_parameter else values)


def copy_weights(weights: NamedWeights, targets: Mapping[str, Tensor]) -> None:
    for weight, target in pair_weights(weights, targets):
        target.copy_(weight)


def pair_weights(weights: NamedWeights, targets: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Raises ValueError unless the stream holds every target's weight once, and nothing else."""
    missing = dict(targets)
    for name, weight in weights:
        target = missing.pop(name, None)
        if target is None:
            raise ValueError(f"the weight {name} is unknown or repeated")
        if target.shape != weight.shape:
            raise ValueError(f"the weight {name} is {list(weight.shape)}, not {list(target.shape)}")
        yield weight, target
    if missing:
        raise ValueError(f"{len(missing)} weights are missing, such as {next(iter(missing))}")
