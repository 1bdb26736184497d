"""Small random vision-language models, with the real classes of their processors, and images for them."""

import io
import json
from typing import NamedTuple

import PIL.Image
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from milepost.content import content_of
from milepost.images import Image
from milepost.models.general.blueprint import Blueprint
from milepost.models.shrinking import shrunken
from tests.support.models import BOS, EOS, byte_tokenizer

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ 'MARKER' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
    "</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


class Family(NamedTuple):
    marker: str
    """What its template writes for an image."""
    tokens: dict[str, str]
    """By the attribute of its tokenizer."""
    ids: dict[str, str]
    """From a key of its config to an attribute of its tokenizer."""
    pixels: dict
    processor: dict = {}  # noqa: RUF012
    config: dict = {}  # noqa: RUF012


def _qwen(patch, rope, **config):
    names = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    return Family(
        "<|vision_start|><|image_pad|><|vision_end|>",
        {f"{key}_token": f"<|{name}|>" for key, name in names.items()},
        {f"{key}_token_id": f"{key}_token" for key in names},
        {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": patch,
            "size": {"shortest_edge": 56**2, "longest_edge": 128**2},
        },
        config=config
        | {"text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | rope}},
    )


_SQUARE = {"size": {"height": 64, "width": 64}}
_SMALL_TOWER = {"image_size": 64, "patch_size": 16}
FAMILIES = {
    "idefics3": Family(
        "<image>",
        {"image_token": "<image>", "a": "<fake_token_around_image>", "b": "<global-img>"},
        {"image_token_id": "image_token"},
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 128},
            "max_image_size": {"longest_edge": 64},
        },
        {"image_seq_len": 4},
        {"vision_config": _SMALL_TOWER, "text_config": {"model_type": "llama"}},
    ),
    "qwen2_vl": _qwen(14, {"mrope_section": [16, 24, 24]}, vision_config={"hidden_size": 8192}),
    "qwen2_5_vl": _qwen(14, {"mrope_section": [16, 24, 24]}, vision_config={"out_hidden_size": 8192}),
    "qwen3_vl": _qwen(16, {"mrope_section": [24, 20, 20]}, vision_config={"out_hidden_size": 4096}),
    "qwen3_vl_moe": _qwen(16, {"mrope_section": [24, 20, 20]}, vision_config={"out_hidden_size": 2048}),
    "qwen3_5": _qwen(16, {"mrope_section": [11, 11, 10]}, vision_config={"out_hidden_size": 4096}),
    "gemma3": Family(
        "<start_of_image>",
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        {f"{key}_token_index": f"{key}_token" for key in ("boi", "eoi", "image")},
        {"image_processor_type": "Gemma3ImageProcessor"} | _SQUARE,
        {"image_seq_length": 4},
        {"mm_tokens_per_image": 4, "vision_config": _SMALL_TOWER | {"vision_use_head": False}},
    ),
    "llava": Family(
        "<image>",
        {"image_token": "<image>"},
        {"image_token_index": "image_token"},
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 64}, "crop_size": 64},
        {"patch_size": 16, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        {"vision_config": _SMALL_TOWER | {"model_type": "clip_vision_model"}},
    ),
    "internvl": Family(
        "<IMG_CONTEXT>",
        {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
        | {"video_token": "<video>"},
        {"image_token_id": "context_image_token"},
        {"image_processor_type": "GotOcr2ImageProcessor", "max_patches": 2} | _SQUARE,
        {"image_seq_length": 4},
        {"vision_config": _SMALL_TOWER},
    ),
    "glm4v": Family(
        "<|begin_of_image|><|image|><|end_of_image|>",
        {"image_token": "<|image|>", "video_token": "<|video|>"}
        | {"start_token": "<|begin_of_image|>", "end_token": "<|end_of_image|>"},
        {"image_token_id": "image_token", "video_token_id": "video_token"}
        | {"image_start_token_id": "start_token", "image_end_token_id": "end_token"},
        {
            "image_processor_type": "Glm4vImageProcessor",
            "size": {"shortest_edge": 56**2, "longest_edge": 2 * 128**2},
        },
        config={
            "text_config": {
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 1e4,
                    "mrope_section": [8, 12, 12],
                    "partial_rotary_factor": 0.5,
                }
            }
        },
    ),
}


def save_sighted(folder, family="idefics3", template=_TEMPLATE, special=()):
    own = FAMILIES[family]
    model = shrunken(
        Blueprint(AutoConfig.for_model(family, **json.loads(json.dumps(own.config))), False, sees=True)
    )
    tokenizer = byte_tokenizer(template.replace("MARKER", own.marker))
    tokenizer.add_tokens([*own.tokens.values(), *special], special_tokens=True)
    for key, attribute in own.ids.items():
        setattr(model.config, key, tokenizer.convert_tokens_to_ids(own.tokens[attribute]))
    model.generation_config.update(bos_token_id=BOS, eos_token_id=EOS, pad_token_id=EOS)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    named = {key: token for key, token in own.tokens.items() if key.endswith("_token")}
    for name, content in {
        "tokenizer_config": settings | {"model_specific_special_tokens": named},
        "preprocessor_config": own.pixels,
        "processor_config": own.processor,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def save_released(folder, family):
    """With the keys that released models have, and that transformers does without."""
    config = json.loads((save_sighted(folder, family) / "config.json").read_text())
    config["vision_config"]["in_chans"] = 3
    if family == "qwen3_vl":
        config["text_config"]["rope_parameters"]["mrope_interleaved"] = True
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load_sighted(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def painted(colour, size=(64, 64), kind="png", **options):
    """The bytes of a file."""
    PIL.Image.new("RGB", size, colour).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def picture(colour, size=(64, 64)):
    return Image.from_bytes(painted(colour, size))


def shown(*pieces, role="user"):
    return {"role": role, "content": content_of(pieces)}
