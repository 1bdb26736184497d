"""From a set of features to a config, with the small random model and the data that they call for."""

import functools
import shutil
import tempfile
from pathlib import Path

import tomli_w
import torch
from safetensors.torch import load_file, save_file

from tests.combinations.page import named
from tests.support.models import byte_tokenizer, save_model
from tests.support.runs import PROMPTS, REWARDS, write_lines
from tests.support.scripted import CHAT_TEMPLATE
from tests.support.sglang_servers import ARGS, COMMAND, save_in_blocks, save_mixture
from tests.support.sighted import painted, save_released, save_sighted
from tests.support.zoo import save_shrunken

STEPS = 3
ADAPTERS = DATASETS = ("first", "second")
QUANTISED = named("Low precision, Low-precision rollout")
_LANGUAGE_MODELS = named("Experts, Other models, Images")
_BRIGHTNESS = f"{REWARDS.with_stem('pictures')}:brightness"
_COLOURS = ("red", "green", "blue", "white")


def _save_pipeline(folder):
    from tests.support.pipelines import save_pipeline  # diffusers takes seconds to import.

    return save_pipeline(folder, "sd3")


def _chatting(save, *arguments, **settings):
    """With a template to which an agent's turns can be appended."""

    def save_with_template(folder):
        byte_tokenizer(CHAT_TEMPLATE).save_pretrained(save(folder, *arguments, **settings))
        return folder

    return save_with_template


_MODELS = {
    "pipeline": _save_pipeline,
    "qwen3": _chatting(save_model),
    "qwen3_moe": _chatting(save_mixture, "qwen3_moe"),
    "qwen3 in blocks": _chatting(save_in_blocks),
    "qwen3_moe in blocks": _chatting(save_in_blocks, "qwen3_moe"),
    "deepseek_v3": _chatting(save_model, "deepseek_v3"),
    "gpt2": _chatting(save_shrunken, "gpt2"),
    "olmoe": _chatting(save_shrunken, "olmoe"),
    "phi3": _chatting(save_shrunken, "phi3"),
    "qwen3_vl": functools.partial(save_released, family="qwen3_vl"),
    "qwen3_vl_moe": functools.partial(save_sighted, family="qwen3_vl_moe"),
}


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def saved(model):
    return _MODELS[model](Path(_scratch().name, model))


def model_for(features):
    has_experts = "Experts" in features
    if "Diffusion" in features and not features & _LANGUAGE_MODELS:
        return saved("pipeline")
    if "Images" in features:
        return saved("qwen3_vl_moe" if has_experts else "qwen3_vl")
    if "Other models" in features:
        return saved("deepseek_v3" if "Megatron Core" in features else "olmoe" if has_experts else "phi3")
    family = "qwen3_moe" if has_experts else "qwen3"
    return saved(f"{family} in blocks" if "SGLang" in features and features & QUANTISED else family)


def format_for(features):
    """INT4 rounds the most, and so is the easiest to see."""
    return "fp8" if "SGLang" in features else "int4"


def save_changed(model, folder, change):
    """A copy in which each of the layers' matrices has gone through `change`."""
    file = shutil.copytree(model, folder) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    changed = {name: change(weight) for name, weight in weights.items() if name.endswith("_proj.weight")}
    save_file(weights | changed, file, {"format": "pt"})
    return folder


def teacher_for(features):
    model = model_for(features)
    folder = model.with_name(f"teacher of {model.name}")
    return folder if folder.exists() else save_changed(model, folder, torch.neg)


def _write_data(features, path):
    rows = [{"prompt": f"{prompt} {path.stem[0]}"} for prompt in PROMPTS]
    for row, colour in zip(rows, _COLOURS, strict=True):
        if "Images" in features or named("Diffusion, SFT") <= features:
            row["image"] = f"{colour}.png"
            path.with_name(row["image"]).write_bytes(painted(colour))
        if "SFT" in features and "Diffusion" not in features:
            row["completion"] = f"It is {colour}."
    return str(write_lines(path, rows))


def _common_settings(features, folder):
    settings = {
        "run.dir": "run",
        "run.steps": STEPS,
        "model.path": str(model_for(features)),
        "model.device": "cpu",
        "model.precision": "fp32",
        "rollout.prompts_per_step": 2,
        "train.lr": 1e-3,
        "train.warmup_steps": 0,
    }
    if "Several datasets" not in features:
        settings["data.path"] = _write_data(features, folder / "prompts.jsonl")
    if "SFT" not in features:
        reward = _BRIGHTNESS if "Diffusion" in features else f"{REWARDS}:varied"
        settings |= {"task.reward": reward, "task.reward_workers": 1, "rollout.samples_per_prompt": 4}
    if not features & named("SFT, Diffusion"):
        settings |= {"rollout.max_new_tokens": 6, "rollout.max_context_tokens": 128}
    return settings


def _settings_of(feature, features, folder):
    match feature:
        case "Experts" | "Other models" | "Images":  # The model and the data switch these on.
            return {}
        case "Asynchronous":
            return {"schedule.max_staleness": 1}
        case "Agents":
            return {"task.agent": f"{REWARDS.with_stem('agents')}:two_turns"}
        case "Several datasets":
            files = {name: _write_data(features, folder / f"{name}.jsonl") for name in DATASETS}
            return {f"datasets.{name}.data.path": file for name, file in files.items()}
        case "Diffusion":
            size = {"diffusion.height_px": 16, "diffusion.width_px": 32, "diffusion.max_prompt_tokens": 24}
            return size if "SFT" in features else size | {"diffusion.steps": 3}
        case "LoRA" if named("SGLang, Experts") <= features:
            return {"lora.rank": 4, "lora.targets": ["q_proj", "k_proj", "v_proj", "o_proj"]}
        case "LoRA":
            return {"lora.rank": 4}
        case "Several adapters":
            return {f"adapters.{name}.run.seed": seed for seed, name in enumerate(ADAPTERS)}
        case "PPO" | "SFT":
            return {"algorithm.name": feature.lower()}
        case "Distillation":  # A pipeline can have no teacher, so any is as good as another.
            teacher = saved("qwen3") if "Diffusion" in features else teacher_for(features)
            return {"distill.teacher": str(teacher), "distill.over": "union"}
        case "Low precision":
            return {"model.precision": format_for(features)}
        case "Low-precision rollout" if "SGLang" in features:
            return {"rollout.precision": "fp8", "model.precision": "bf16"}
        case "Low-precision rollout":
            return {"rollout.precision": format_for(features)}
        case "Engine processes":
            return {"rollout.engines": 2}
        case "Taking turns":
            return {"rollout.take_turns": True, "train.paused_state": "host"}
        case "SGLang":
            return {"rollout.backend": "sglang", "sglang.command": COMMAND, "sglang.args": ARGS}
        case "FSDP2 ranks":
            return {"train.ranks": 2}
        case "Megatron Core":
            return {"train.backend": "megatron", "train.ranks": 2, "train.tensor_ranks": 2}
        case "Offloaded optimizer":
            return {"train.optimizer_state": "disk"}
        case "Dedicated evaluation":
            return {"eval.mode": "dedicated", "eval.data": _write_data(features, folder / "held_out.jsonl")}
        case "Replay":
            return {"rollout.replay": "run", "run.dir": "replayed"}
        case "Ray":  # A cluster's tests give its address in the place of this one.
            return {"cluster.address": "127.0.0.1:9"}
    raise AssertionError(f"docs/combinations.md has a feature that no test can switch on: {feature}")


def write_config(features, folder):
    settings, sections = _common_settings(features, folder), {}
    for feature in sorted(features):
        settings |= _settings_of(feature, features, folder)
    for key, value in settings.items():
        *tables, name = key.split(".")
        functools.reduce(lambda table, inner: table.setdefault(inner, {}), tables, sections)[name] = value
    (folder / "config.toml").write_text(tomli_w.dumps(sections))
    return folder / "config.toml"
