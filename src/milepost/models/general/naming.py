"""Where the weights of a model's files lie in transformers' modules, which rename and stack them.

Weights keep the files' names, which SGLang knows and exports need, and are views of the modules' tensors.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from milepost.models.general.blueprint import drop_other_modalities
from milepost.models.network import Rows

Shapes = Mapping[str, Sequence[int]]
_STALE_BUFFERS = (r"rotary_emb\.inv_freq$", r"\.position_ids$", r"\.masked_bias$")
"""Older versions of transformers saved them."""


class Naming(NamedTuple):
    rows: dict[str, Rows]
    aliases: dict[str, str]
    """From a tied weight's further names to its name in `rows`."""
    spare: dict[str, str]
    """The weights that are not trained, with their names in transformers' modules."""


def state_of(modules: Any) -> list[Tensor]:
    saved = {id(tensor) for tensor in modules.state_dict(keep_vars=True).values()}
    return [*modules.parameters(), *(buffer for buffer in modules.buffers() if id(buffer) in saved)]


def name_weights(modules: Any, stored: Shapes) -> Naming:
    """Takes whole modules, and drops their other modalities. Raises ValueError if a weight does not fit."""
    state, transforms = modules.state_dict(keep_vars=True), get_model_conversion_mapping(modules)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    ignored = [*(modules._keys_to_ignore_on_load_unexpected or ()), *_STALE_BUFFERS]
    drop_other_modalities(modules)
    numbers = {id(tensor): number for number, tensor in enumerate(state_of(modules))}

    sources: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    spare = {}
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, modules.base_model_prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        if target in state and id(state[target]) in numbers:
            sources[target][pattern].append(name)
        elif target in state or any(re.search(each, key) for each in ignored for key in (name, target)):
            spare[name] = target
        else:
            raise ValueError(f"the weight {name} is unknown")

    rows: dict[str, Rows] = {}
    aliases, named = dict[str, str](), dict[int, list[str]]()
    for target in (key for key in state if key in sources):
        number, parts = numbers[id(state[target])], sources[target]
        own = _lay_out(number, state[target].shape, parts, by_pattern, stored)
        if number in named:
            aliases |= dict(zip(own, named[number], strict=True))
        else:
            named[number] = list(own)
            rows |= own
    unnamed = {identity for identity, number in numbers.items() if number not in named}
    if missing := [key for key, tensor in state.items() if id(tensor) in unnamed]:
        raise ValueError(f"{len(missing)} weights are missing, such as {missing[0]}")
    return Naming(rows, aliases, spare)


def _lay_out(
    number: int,
    shape: Sequence[int],
    parts: Mapping[str | None, list[str]],
    converters: Mapping[str, Any],
    stored: Shapes,
) -> dict[str, Rows]:
    """Stacks and concatenations leave each weight a range of rows. Other conversions do not."""
    first = next(iter(parts))
    converter = None if first is None else converters[first]
    columns = (
        [parts.get(pattern, []) for pattern in converter.source_patterns] if converter else [parts[None]]
    )
    match converter.operations if converter else []:
        case [MergeModulelist(dim=0)] | [MergeModulelist(dim=0), Concatenate(dim=1)]:
            if any(len(column) != shape[0] for column in columns):
                raise ValueError(f"it lacks some experts beside {parts[first][0]}")
            names, axes, length = (
                [name for expert in zip(*columns, strict=True) for name in expert],
                2,
                shape[0] * shape[1],
            )
        case [Transpose(check_dims=True)] if tuple(stored[parts[first][0]]) != tuple(shape):
            raise ValueError(
                f"its {parts[first][0]} is transposed; load it with transformers and save it again"
            )
        case [] | [Concatenate(dim=0)] | [Transpose(check_dims=True)] if shape:
            names, axes, length = [name for column in columns for name in column], 1, shape[0]
        case operations:
            how = ", ".join(type(operation).__name__ for operation in operations) or "a scalar"
            raise NotImplementedError(f"{parts[first][0]} cannot be updated in place ({how})")

    rows, start = {}, 0
    for name in names:
        if not stored[name] or tuple(stored[name][1:]) != tuple(shape[axes:]):
            raise ValueError(f"the weight {name} is {list(stored[name])}, for a tensor of {list(shape)}")
        rows[name] = Rows(number, start, start := start + stored[name][0], axes)
    if start != length:
        raise ValueError(f"the weight {names[0]} is {list(stored[names[0]])}, for a tensor of {list(shape)}")
    return rows
