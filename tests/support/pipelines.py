"""Shrunken random pipelines of each family, made and saved by diffusers, and runs on them."""

from pathlib import Path

import diffusers
import numpy as np
import PIL.Image
import tomli_w
import torch
import transformers
from safetensors.torch import load_file

from milepost.config import load_config
from milepost.diffusion.blueprint import Blueprint, FlowSettings
from tests.support.models import byte_tokenizer
from tests.support.runs import write_lines

FAMILIES = ("sd3", "qwen", "wan")
PROMPTS = ("a cat", "two red dogs", "the sea at night", "4")
TASK = Path(__file__).with_name("pictures.py")
SIZE = {"height_px": 16, "width_px": 32, "max_prompt_tokens": 24}
_VIDEO_VAE = {"base_dim": 3, "z_dim": 4, "dim_mult": [1, 1, 1], "num_res_blocks": 1}
_VIDEO_VAE |= {"temperal_downsample": [False, True]}
_VIDEO_VAE |= {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [1.5, 0.5, 2.0, 1.0]}
_T5 = {"vocab_size": 258, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
_HEADS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}


def _sd3():
    clip = transformers.CLIPTextConfig(
        vocab_size=258,
        hidden_size=8,
        intermediate_size=8,
        projection_dim=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=2,
    )
    tokenizer = byte_tokenizer()
    tokenizer.model_max_length = 20
    return diffusers.StableDiffusion3Pipeline(
        diffusers.SD3Transformer2DModel(
            sample_size=8,
            in_channels=4,
            out_channels=4,
            joint_attention_dim=32,
            caption_projection_dim=32,
            pooled_projection_dim=16,
            pos_embed_max_size=12,
            dual_attention_layers=(0,),
            qk_norm="rms_norm",
            **_HEADS,
        ),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            block_out_channels=[4, 4],
            norm_num_groups=1,
            scaling_factor=1.5,
            shift_factor=0.06,
        ),
        transformers.CLIPTextModelWithProjection(clip),
        tokenizer,
        transformers.CLIPTextModelWithProjection(clip),
        tokenizer,
        transformers.T5EncoderModel(transformers.T5Config(**_T5)),
        byte_tokenizer(),
    )


def _qwen():
    text = {"vocab_size": 258, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    return diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02
        ),
        diffusers.AutoencoderKLQwenImage(**_VIDEO_VAE),
        transformers.Qwen2_5_VLForConditionalGeneration(
            transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
        ),
        byte_tokenizer(),
        diffusers.QwenImageTransformer2DModel(
            in_channels=16, out_channels=4, joint_attention_dim=16, axes_dims_rope=(8, 4, 4), **_HEADS
        ),
    )


def _wan():
    """With the scheduler that Wan's own folders have."""
    return diffusers.WanPipeline(
        byte_tokenizer(),
        transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5)),
        diffusers.AutoencoderKLWan(**_VIDEO_VAE, scale_factor_spatial=4, scale_factor_temporal=2),
        diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        diffusers.WanTransformer3DModel(
            in_channels=4, out_channels=4, text_dim=32, freq_dim=16, ffn_dim=32, rope_max_seq_len=32, **_HEADS
        ),
    )


def _wan_2_2():
    """Its VAE folds 2 x 2 pixels into channels, and its pipeline gives each token a timestep."""
    folding = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "is_residual": True, "base_dim": 8}
    vae = diffusers.AutoencoderKLWan(**_VIDEO_VAE | folding, scale_factor_spatial=8, scale_factor_temporal=2)
    return diffusers.WanPipeline(**_wan().components | {"vae": vae}, expand_timesteps=True)


def save_pipeline(folder, family):
    torch.manual_seed(0)
    pipeline = {"sd3": _sd3, "qwen": _qwen, "wan": _wan, "wan 2.2": _wan_2_2}[family]()
    with torch.no_grad():  # Norms start at 1, where leaving one out would not show.
        for parameter in pipeline.transformer.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
        for name, parameter in pipeline.vae.named_parameters():  # Or its biases would drown the latents.
            parameter *= 0.05 if name.endswith("bias") else 1
    pipeline.save_pretrained(folder)
    return folder


def hub_folder(cache, name):
    """Where a hub's cache, which stands in for the hub, has this model."""
    repository, revision = cache / f"models--{name.replace('/', '--')}", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    return repository / "snapshots" / revision


def size_of(family):
    # Qwen-Image puts a long instruction before the prompt, and here a token is a byte.
    return SIZE | {"sd3": {}, "qwen": {"max_prompt_tokens": 256}, "wan": {"frames": 3}}[family]


def load_pipeline(folder, **settings):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **settings)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw_with(pipeline, family, prompt, seeds, steps, guidance, negative="", device="cpu"):
    """diffusers' own samples, as `[samples, frames, height, width, 3]` from 0 to 255, unrounded."""
    size = size_of(family)
    each = "num_videos_per_prompt" if family == "wan" else "num_images_per_prompt"
    settings = {"true_cfg_scale" if family == "qwen" else "guidance_scale": guidance, each: len(seeds)}
    settings |= {"num_frames": size["frames"]} if family == "wan" else {}
    (pixels,) = pipeline.to(device)(
        prompt=prompt,
        negative_prompt=negative,
        height=size["height_px"],
        width=size["width_px"],
        max_sequence_length=size["max_prompt_tokens"],
        num_inference_steps=steps,
        generator=[torch.Generator(device).manual_seed(seed) for seed in seeds],
        output_type="np",
        return_dict=False,
        **settings,
    )
    return 255 * (pixels if family == "wan" else pixels[:, None])


def settings_for(model, family="sd3"):
    """For `milepost.train`, but for `data.path` and `run.dir`."""
    return {
        "run": {"steps": 2},
        "model": {"path": str(model), "device": "cpu", "precision": "fp32"},
        "diffusion": size_of(family) | {"steps": 3},
        "task": {"reward": f"{TASK}:brightness", "reward_workers": 1},
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 4},
        "train": {"lr": 1e-3, "warmup_steps": 0},
    }


def write_config(folder, model, family="sd3"):
    write_lines(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    (folder / "config.toml").write_text(
        tomli_w.dumps(settings_for(model, family) | {"data": {"path": "prompts.jsonl"}})
    )
    return folder / "config.toml"


def write_sft_config(folder, model, family="sd3"):
    """With random pictures, of another size than the run's."""
    rng, rows = np.random.default_rng(0), []
    for prompt in PROMPTS:
        names = [f"{prompt}-{frame}.png" for frame in range(size_of(family).get("frames", 1))]
        for name in names:
            PIL.Image.fromarray(rng.integers(256, size=(20, 50, 3), dtype=np.uint8)).save(folder / name)
        rows.append({"caption": prompt, "images": names})
    write_lines(folder / "shown.jsonl", rows)
    settings = settings_for(model, family) | {"data": {"path": "shown.jsonl"}, "algorithm": {"name": "sft"}}
    settings |= {"diffusion": size_of(family), "task": {}, "rollout": {"prompts_per_step": 4}}
    (folder / "sft.toml").write_text(tomli_w.dumps(settings))
    return folder / "sft.toml"


def blueprint_of(model, family="sd3", dtype=torch.float32, overrides=()):
    config = load_config(settings_for(model, family) | {"data": {"path": "unread"}}, overrides)
    return Blueprint(FlowSettings.of(config, dtype))


def trained_weights(folder):
    """A pipeline's transformer's, or an adapter's."""
    (file,) = [*folder.glob("transformer/*.safetensors"), *folder.glob("*.safetensors")]
    return load_file(file)


def assert_same_weights(folder, other):
    ours, theirs = trained_weights(folder), trained_weights(other)
    assert {name: own.dtype for name, own in ours.items()} == {
        name: own.dtype for name, own in theirs.items()
    }
    assert all(torch.equal(weight, theirs[name]) for name, weight in ours.items())


def assert_exact(run):
    """Every ratio was 1, while the weights moved."""
    assert set(run.column("logprob_gap/max")) == {0.0}
    assert run.column("logprob_gap/tokens") == run.column("train/loss_steps")
    assert all(run.column("grad_norm"))
