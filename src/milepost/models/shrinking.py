"""A small random copy of a model, with its kinds of layer, from its config alone."""

import copy
import dataclasses
import itertools
import re
from typing import Any

import torch
from transformers.utils import logging

from milepost.models.general.architecture import CHOSEN_KEYS
from milepost.models.general.blueprint import Blueprint, blocks_of, reference_kernels
from milepost.runtime.quiet import without_warnings
from milepost.trace import Ints

VOCAB_SIZE = 512
_MAX_PARAMETERS = 3 * 10**8
_LEAST_LAYERS = 2
_CAPS = {
    "vocab_size.*": VOCAB_SIZE,
    r".*(intermediate|ffn|mlp_hidden).*|n_inner|d_ff|.*lora_rank|moe_latent_size|hidden_size_per_layer.*": 64,
    "(num|n|moe_num)_(local_|routed_)?experts": 16,
    "|".join(CHOSEN_KEYS): 4,
    "n_group": 4,
    "topk_group|first_k_dense_replace": 2,
    # Short enough for a few tokens to cross.
    "(sliding|attention)_window(_size)?|window_size|.*chunk_size|floor_scale": 16,
}
_WIDTH_CAPS = {
    "mamba_num_heads|linear_num_value_heads": 4,
    "n_groups|linear_num_key_heads": 2,
    "index_n_heads": 32,  # With few, many keys would tie at a score of 0, and be chosen by chance.
}
_MARKING_KEYS = r"(?!(pad|bos|eos)_).*_token_(id|index)"
_TEXT_WIDTH_KEYS = r"(out_|output_|text_|llm_)?hidden_size|projection_dim|output_dim"
"""A tower's, where they equal the language model's."""
Settings = dict[str, Any]


def shrunken(blueprint: Blueprint) -> Any:
    """transformers' model, in fp32. Raises the last attempt's error if no copy runs.

    Configs tie their sizes together in ways of their own, so it shrinks less and less until one does.
    """
    failure: Exception = MemoryError("no copy of it is small enough")
    kinds = _kinds_of_layer(blueprint.hollow(torch.float32))
    for narrow, shallow in itertools.product([True, False], repeat=2):
        try:
            # The warnings would be about sizes that the user never chose.
            with without_warnings(logging), torch.random.fork_rng(devices=[]):
                small = dataclasses.replace(blueprint, config=_shrink(blueprint.config, narrow, shallow))
                hollow = small.hollow(torch.float32)
                if hollow.num_parameters() <= _MAX_PARAMETERS and _kinds_of_layer(hollow) == kinds:
                    torch.default_generator.manual_seed(0)
                    return _stirred(small.build(torch.float32))
        except Exception as error:
            failure = error
    raise failure


def shrunken_ids(config: Any, ids: Ints) -> Ints:
    """A model's ids as its copy's. Those that its config names, such as an image's, stay apart."""
    small = 2 + ids % (VOCAB_SIZE // 2 - 2)
    for key, token in _shrunken_marks(config).items():
        small[ids == getattr(config, key)] = token
    return small


def _shrunken_marks(config: Any) -> dict[str, int]:
    marks = {
        key: v for key, v in config.to_dict().items() if type(v) is int and re.fullmatch(_MARKING_KEYS, key)
    }
    order = sorted(set(marks.values()))
    return {key: VOCAB_SIZE // 2 + order.index(token) for key, token in marks.items()}


def _kinds_of_layer(modules: Any) -> set[frozenset[str]]:
    return {frozenset(type(module).__name__ for module in block.modules()) for block in blocks_of(modules)}


def _shrink(config: Any, narrow: bool, shallow: bool) -> Any:
    settings = _shrunken_settings(config, narrow, shallow)
    if "text_config" in config.sub_configs:
        settings |= _shrunken_marks(config)
        before, after = config.text_config.hidden_size, settings["text_config"].get("hidden_size")
        for part in (settings, settings.get("vision_config") or {}):
            part |= {
                key: after for key in part if part[key] == before and re.fullmatch(_TEXT_WIDTH_KEYS, key)
            }
    small = type(config).from_dict(settings)
    small.name_or_path = config.name_or_path  # Where its own code lies, if it has any.
    return small


def _shrunken_settings(config: Any, narrow: bool, shallow: bool) -> Settings:
    settings: Settings = copy.deepcopy(config.to_dict())
    names = config.attribute_map
    for key in config.sub_configs:
        if part := getattr(config, key, None):
            settings[key] = _shrunken_settings(part, narrow, shallow)
    for key, value in settings.items():
        for pattern, cap in (_CAPS | (_WIDTH_CAPS if narrow else {})).items():
            if re.fullmatch(pattern, key) and not (
                key == "window_size" and "patch_size" in settings
            ):  # Pixels.
                settings[key] = _capped(value, cap)
        if re.fullmatch("(pad|bos|eos)_token_id", key) and value is not None:
            settings[key] = 1
    if narrow:
        hidden_key, heads_key = (names.get(key, key) for key in ("hidden_size", "num_attention_heads"))
        if "depth" in settings and "num_heads" in settings:  # A tower's own words.
            hidden_key, heads_key = "embed_dim" if "embed_dim" in settings else hidden_key, "num_heads"
        _narrow(settings, hidden_key, heads_key)
    for own in (settings.get("per_layer_config") or {}).values():
        own |= {
            key: _capped(own[key], settings[key])
            for key in own
            if re.search("heads|_size|window", key) and settings.get(key)
        }
    if shallow:
        _drop_layers(settings, names.get("num_hidden_layers", "num_hidden_layers"))
        _drop_tower_layers(settings)
    return settings


def _capped(value: Any, cap: int) -> Any:
    if isinstance(value, list):
        return [_capped(item, cap) for item in value]
    return min(value, cap) if type(value) is int else value


def _narrow(settings: Settings, hidden_key: str, heads_key: str) -> None:
    """Fewer heads of the same size, on which RoPE's settings depend."""
    hidden, heads = settings.get(hidden_key), settings.get(heads_key)
    if type(hidden) is not int:
        return
    if type(heads) is not int:
        settings[hidden_key] = min(hidden, 128)
        if settings.get("num_heads") and settings.get("head_dim"):  # A recurrent model's fill its width.
            settings["num_heads"] = settings["num_heads"] * settings[hidden_key] // hidden
        return
    groups = heads // (settings.get("num_key_value_heads") or heads)
    settings[heads_key] = fewer = min(heads, 4) if groups > 1 and heads % 4 == 0 else min(heads, 2)
    if settings.get("num_key_value_heads"):
        settings["num_key_value_heads"] = fewer // 2 if groups > 1 else fewer
    settings[hidden_key] = min(hidden, 128) if settings.get("head_dim") else hidden // heads * fewer


def _drop_layers(settings: Settings, key: str) -> None:
    """Keeps the first layers, up to one of every kind."""
    if type(layers := settings.get(key)) is not int:
        return
    lists = {
        name: value for name, value in settings.items() if isinstance(value, list) and len(value) == layers
    }
    marks = [value for value in lists.values() if value != list(range(layers))]
    kinds = [repr([value[layer] for value in marks]) for layer in range(layers)]
    dense = settings.get("first_k_dense_replace") or 0
    kept = min(layers, max(_LEAST_LAYERS, dense + 1, *(kinds.index(kind) + 1 for kind in kinds)))
    if settings.get("num_kv_shared_layers"):  # Each kind once more, borrowing keys from the first.
        settings["num_kv_shared_layers"], kept = kept, 2 * kept
    if overrides := settings.get("per_layer_config"):
        settings["per_layer_config"] = {layer: own for layer, own in overrides.items() if int(layer) < kept}
    settings |= {key: kept} | {name: value[:kept] for name, value in lists.items()}


def _drop_tower_layers(settings: Settings) -> None:
    """Keeps a layer for each that its config picks out by number, and one more."""
    if type(settings.get("depth")) is int:
        picked = {key: value for key, value in settings.items() if key.endswith("_indexes") and value}
        settings |= {key: list(range(min(len(value), _LEAST_LAYERS))) for key, value in picked.items()}
        settings["depth"] = min(settings["depth"], _LEAST_LAYERS + bool(picked))


@torch.no_grad()
def _stirred(modules: Any) -> Any:
    """transformers starts with zeros, ones and faint weights, under which few faults would show."""
    for tensor in {id(t): t for t in modules.state_dict(keep_vars=True).values()}.values():
        if tensor.is_floating_point() and tensor.ndim > 1:
            tensor.normal_(std=max(tensor.shape[-1], 16) ** -0.5)
        elif tensor.is_floating_point() and tensor.isfinite().all():
            # Halved, since attention between unit norms is so sharp that it magnifies rounding.
            tensor.mul_(0.5).add_(torch.randn_like(tensor), alpha=0.05)
    with reference_kernels(modules):
        modules(input_ids=torch.arange(2, 8)[None], use_cache=True)
    return modules
