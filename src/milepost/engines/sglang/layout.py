"""How SGLang fuses a decoder's weights and slices them between ranks, so that its checksums can be redone."""

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from milepost.kernels.elements import E4M3
from milepost.models import Mixture
from milepost.models.architecture import DecoderMixture, dtype_of
from milepost.models.quantisation.checkpoints import SCALES

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
FUSED_INTO = {part: whole for whole, parts in FUSED.items() for part in parts}
_GATES_AND_UPS, _DOWNS = "experts.w13_weight", "experts.w2_weight"
_VOCAB_MULTIPLE = 64


class Parameter(NamedTuple):
    """One of SGLang's."""

    name: str
    sources: tuple[str, ...]
    """Under Hugging Face's names, in the order of their rows in it."""
    is_fp32: bool = False
    """At any precision."""

    @property
    def kind(self) -> str:
        return re.sub(r"\d+", "", self.name)

    @property
    def is_norm(self) -> bool:
        """Every rank holds those whole, and no quantisation touches them."""
        return self.name.endswith("norm.weight")


class Slicing(NamedTuple):
    ranks: int
    key_heads: int
    dtype: torch.dtype
    expert_ranks: int = 1
    """The experts are dealt to so many runs of ranks, and each run slices its own."""


def parameters_of(names: Collection[str], mixture: Mixture | None = None) -> list[Parameter]:
    plain = {name for name in names if not name.endswith(SCALES)}
    parameters = set(_parameters_of_mixture(mixture) if isinstance(mixture, DecoderMixture) else ())
    taken = {source for parameter in parameters for source in parameter.sources}
    for name in plain - taken:
        *path, module, leaf = name.split(".")
        whole = FUSED_INTO.get(module, module)
        own, *sources = (".".join([*path, part, leaf]) for part in (whole, *FUSED.get(whole, [whole])))
        parameters.add(Parameter(own, tuple(sources), dtype_of(name, torch.bfloat16) == torch.float32))
    scales = [_scales_of(each) for each in parameters if each.sources[0] + SCALES in names]
    return sorted([*parameters, *scales])


def digests_of(parameter: Parameter, sources: Sequence[Tensor], slicing: Slicing) -> list[str]:
    """For each tensor-parallel rank, the SHA-256 of the bytes that it holds."""
    digests, dtype = [], torch.float32 if parameter.is_fp32 else slicing.dtype
    for rank in range(slicing.ranks):
        digest = hashlib.sha256()
        for rows in _held_by(rank, parameter, [tensor.detach() for tensor in sources], slicing):
            held = rows.to("cpu", E4M3 if rows.dtype == E4M3 else dtype)
            digest.update(held.contiguous().view(-1).view(torch.uint8).numpy().data)
        digests.append(digest.hexdigest())
    return digests


def _scales_of(codes: Parameter) -> Parameter:
    """They are fused and sliced as their codes are, since no block is ever cut."""
    return Parameter(codes.name + SCALES, tuple(source + SCALES for source in codes.sources), is_fp32=True)


def _parameters_of_mixture(mixture: DecoderMixture) -> Iterator[Parameter]:
    """Those of the routers and the routed experts. Shared experts are laid out as any MLP is."""
    names = mixture.names
    for layer in (f"model.layers.{number}" for number in mixture.layers):
        block = f"{layer}.{names.router.partition('.')[0]}"
        yield Parameter(f"{block}.gate.weight", (f"{layer}.{names.router}",), mixture.affinity == "sigmoid")
        for own, parts in [(_GATES_AND_UPS, (names.gate, names.up)), (_DOWNS, (names.down,))]:
            sources = (f"{layer}.{part.format(n)}" for n in range(mixture.experts) for part in parts)
            yield Parameter(f"{block}.{own}", tuple(dict.fromkeys(sources)))  # A stack has one name.


def _held_by(rank: int, parameter: Parameter, sources: list[Tensor], slicing: Slicing) -> list[Tensor]:
    names = [name.removesuffix(SCALES) for name in parameter.sources]
    if _GATES_AND_UPS in parameter.name:
        is_stack = sources[0].ndim == 3
        matrices = [half for expert in sources[0] for half in expert.chunk(2)] if is_stack else sources
        return _expert_slices(matrices, 0, slicing, rank)
    if _DOWNS in parameter.name:
        return _expert_slices(list(sources[0]) if sources[0].ndim == 3 else sources, 1, slicing, rank)
    named = zip(names, sources, strict=True)
    return [rows for name, tensor in named for rows in _slices(name, tensor, slicing, rank)]


def _expert_slices(matrices: list[Tensor], dim: int, slicing: Slicing, rank: int) -> list[Tensor]:
    parts, count = slicing.ranks // slicing.expert_ranks, len(matrices) // slicing.expert_ranks
    run, part = divmod(rank, parts)
    return [matrix.tensor_split(parts, dim)[part] for matrix in matrices[run * count : (run + 1) * count]]


def _slices(name: str, tensor: Tensor, slicing: Slicing, rank: int) -> list[Tensor]:
    ranks = slicing.ranks
    match name.split(".")[-2:]:
        case ["q_proj" | "gate_proj" | "up_proj", _]:
            return [tensor.tensor_split(ranks)[rank]]
        case ["k_proj" | "v_proj", _]:
            parts = min(ranks, slicing.key_heads)  # With fewer heads than ranks, neighbours share one.
            return [tensor.tensor_split(parts)[rank * parts // ranks]]
        case ["o_proj" | "down_proj", "weight"]:
            return [tensor.tensor_split(ranks, dim=1)[rank]]
        case ["embed_tokens" | "lm_head", "weight"]:
            size = _padded_vocab(len(tensor), ranks) // ranks
            rows = tensor[rank * size : (rank + 1) * size]
            return [rows, tensor.new_zeros(size - len(rows), tensor.shape[1])]
    return [tensor]


def _padded_vocab(size: int, ranks: int) -> int:
    padded = size + -size % _VOCAB_MULTIPLE
    return size + -size % (_VOCAB_MULTIPLE * ranks) if padded % ranks else padded
