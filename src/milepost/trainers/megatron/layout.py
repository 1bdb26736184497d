"""How a model divides over ranks. It is arithmetic, and needs neither weights nor Megatron Core."""

from itertools import accumulate, pairwise
from typing import NamedTuple

from milepost.config import TrainConfig
from milepost.errors import InputError
from milepost.models.architecture import DecoderArchitecture
from milepost.models.latent import LatentArchitecture
from milepost.trainers.sequence import can_deal_heads


class Size(NamedTuple):
    """Parameters of matrices, by how ranks hold them."""

    split: int = 0
    """Each of a tensor group has a part."""
    copied: int = 0
    """Each has all."""
    experts: int = 0


def size_of_stage(shape: DecoderArchitecture, layers: range) -> Size:
    tables = (layers.start == 0) + (layers.stop == shape.layers)
    tables = min(tables, 1) if shape.tied_embeddings else tables
    sizes = [Size(tables * shape.vocab_size * shape.hidden_size), *(size_of_layer(shape, n) for n in layers)]
    return Size(*map(sum, zip(*sizes, strict=True)))


def size_of_layer(shape: DecoderArchitecture, layer: int) -> Size:
    split, copied, _ = _size_of_attention(shape, layer)
    hidden, mixture = shape.hidden_size, shape.mixture
    if not mixture or layer not in mixture.layers:
        return Size(split + 3 * shape.mlp_size * hidden, copied)
    copied += (mixture.experts + 3 * mixture.shared_size) * hidden
    return Size(split, copied, mixture.experts * 3 * mixture.expert_size * hidden)


def stages_of(shape: DecoderArchitecture, count: int) -> list[range]:
    """Each stage's layers, cut so that the stages compute about equally much. The last has the head too."""
    share = shape.mixture.chosen / shape.mixture.experts if shape.mixture else 0
    sizes = (size_of_layer(shape, layer) for layer in range(shape.layers))
    before = list(accumulate((size.split + size.copied + share * size.experts for size in sizes), initial=0))
    total, starts, edges = before[-1] + shape.vocab_size * shape.hidden_size, _starts(shape), [0]
    for left in range(count - 1, 0, -1):
        even = before[edges[-1]] + (total - before[edges[-1]]) / (left + 1)
        possible = starts[starts.index(edges[-1]) + 1 : len(starts) - left + 1]
        edges.append(min((abs(before[start] - even), start) for start in possible)[1])
    return [range(*pair) for pair in pairwise([*edges, shape.layers])]


def check_layout(shape: DecoderArchitecture, config: TrainConfig) -> None:
    faults = [
        _stage_fault(shape, config.pipeline_ranks),
        _attention_fault(shape, config.tensor_ranks, config.sequence_ranks),
        _expert_fault(shape, config.expert_ranks),
    ]
    if any(faults):
        lines = [_fitting(shape, config.ranks, stages) for stages in _divisors(config.ranks)]
        raise InputError(
            f"{' '.join(filter(None, faults))}\nWith train.ranks = {config.ranks}, these layouts fit:\n"
            + "\n".join(filter(None, lines))
        )


def _size_of_attention(shape: DecoderArchitecture, layer: int) -> Size:
    hidden, heads = shape.hidden_size, shape.query_heads
    if not isinstance(shape, LatentArchitecture):
        return Size((shape.qkv_size + heads * shape.head_dim) * hidden)
    query_rank = shape.query_rank or 0
    each_head = (query_rank or hidden) * shape.head_dim + hidden * shape.value_dim
    each_head += shape.latent_rank * (shape.plain_dim + shape.value_dim)
    copied = hidden * (query_rank + shape.latent_rank + shape.rotated_dim)
    if (indexer := shape.indexer) and layer in indexer.layers:
        copied += query_rank * indexer.heads * indexer.dim + hidden * (indexer.dim + indexer.heads)
    return Size(heads * each_head, copied)


def _starts(shape: DecoderArchitecture) -> list[int]:
    """Where a stage can begin. Only hidden states travel, so a layer stays with the indexer that it uses."""
    indexer = shape.indexer if isinstance(shape, LatentArchitecture) else None
    return list(indexer.layers if indexer else range(shape.layers))


def _stage_fault(shape: DecoderArchitecture, stages: int) -> str | None:
    if stages <= (most := len(_starts(shape))):
        return None
    layers = "layers" if most == shape.layers else "layers with an indexer, and each stage begins at one"
    return f"train.pipeline_ranks is {stages}, but the model has {most} {layers}."


def _attention_fault(shape: DecoderArchitecture, tensor: int, sequence: int) -> str | None:
    queries, keys = shape.query_heads, shape.key_heads
    if keys % tensor:
        return f"train.tensor_ranks is {tensor}, which does not divide the model's {keys} key heads."
    if shape.mlp_size % tensor and len(shape.mixture.layers if shape.mixture else ()) < shape.layers:
        return f"train.tensor_ranks is {tensor}, which does not divide the model's MLP of {shape.mlp_size}."
    trades_heads = not (isinstance(shape, LatentArchitecture) and shape.indexer)
    if trades_heads and not can_deal_heads(queries // tensor, keys // tensor, sequence):
        return (
            f"train.sequence_ranks is {sequence}, but a tensor rank's {queries // tensor} query heads and "
            f"{keys // tensor} key heads cannot be dealt to so many."
        )
    return None


def _expert_fault(shape: DecoderArchitecture, ranks: int) -> str | None:
    if not shape.mixture or shape.mixture.experts % ranks == 0:
        return None
    return (
        f"train.expert_ranks is {ranks}, which does not divide the model's {shape.mixture.experts} experts."
    )


def _fitting(shape: DecoderArchitecture, ranks: int, stages: int) -> str | None:
    if _stage_fault(shape, stages):
        return None
    each = ranks // stages
    pairs = [
        f"{tensor} x {sequence}"
        for tensor in _divisors(each)
        for sequence in _divisors(each // tensor)
        if not _attention_fault(shape, tensor, sequence)
    ]
    experts = [str(count) for count in _divisors(each) if not _expert_fault(shape, count)]
    line = f"  pipeline_ranks {stages}; tensor_ranks x sequence_ranks {', '.join(pairs)}"
    return f"{line}; expert_ranks {', '.join(experts)}" if shape.mixture else line


def _divisors(number: int) -> list[int]:
    return [count for count in range(1, number + 1) if number % count == 0]
