"""A group of 16 at Stable Diffusion 3.5 Medium's shape and 512 x 512, against diffusers; then whole steps."""

import argparse
import asyncio
import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers

import milepost
from benchmarks.compare import describe_device, median_of, read_metrics
from benchmarks.workloads import SMOLLM2
from milepost.config import ModelConfig, load_config
from milepost.diffusion.blueprint import Blueprint, FlowSettings
from milepost.diffusion.coders import Coders
from milepost.diffusion.determinism import computing_as
from milepost.diffusion.engine.engine import FlowEngine, Order

SAMPLES, STEPS, GUIDANCE, PROMPT = 16, 10, 4.5, "a lighthouse on a cliff at dusk, in oils"
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
SIDE_PX, DTYPE = (512, torch.bfloat16) if DEVICE.type == "cuda" else (32, torch.float32)
OURS = "Milepost, deterministic"
BATCHED = "diffusers, as one batch"


def random_pipeline(tokenizer_name):
    """On a CPU, as a rehearsal, it is far narrower and shallower."""
    narrower, most_layers = (1, 100) if DEVICE.type == "cuda" else (16, 2)

    def clip(width, layers):
        sizes = dict.fromkeys(["hidden_size", "projection_dim"], width // narrower)
        sizes |= {"intermediate_size": 4 * width // narrower, "num_hidden_layers": min(layers, most_layers)}
        config = transformers.CLIPTextConfig(**sizes, num_attention_heads=max(1, width // narrower // 64))
        return transformers.CLIPTextModelWithProjection(config)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name, model_max_length=77)
    layers, heads, text = min(24, most_layers), 24 // narrower, 4096 // narrower
    t5 = {"d_model": text, "d_ff": 10240 // narrower, "num_layers": layers, "num_heads": 64 // narrower}
    torch.manual_seed(0)
    with DEVICE:
        pipeline = diffusers.StableDiffusion3Pipeline(
            diffusers.SD3Transformer2DModel(
                num_layers=layers,
                num_attention_heads=heads,
                joint_attention_dim=text,
                caption_projection_dim=64 * heads,
                pooled_projection_dim=2048 // narrower,
                pos_embed_max_size=384,
                dual_attention_layers=tuple(range(min(13, layers - 1))),
                qk_norm="rms_norm",
            ),
            diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
            diffusers.AutoencoderKL(
                down_block_types=["DownEncoderBlock2D"] * 4,
                up_block_types=["UpDecoderBlock2D"] * 4,
                block_out_channels=[max(32, width // narrower) for width in (128, 256, 512, 512)],
                layers_per_block=2,
                latent_channels=16,
                scaling_factor=1.5305,
                shift_factor=0.0609,
                use_quant_conv=False,
                use_post_quant_conv=False,
            ),
            clip(768, 12),
            tokenizer,
            clip(1280, 32),
            tokenizer,
            transformers.T5EncoderModel(
                transformers.T5Config(**t5, vocab_size=len(tokenizer), feed_forward_proj="gated-gelu")
            ).eval(),
            tokenizer,
        )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(DEVICE, DTYPE)


def settings_in(folder):
    (folder / "prompts.txt").write_text(PROMPT)
    return {
        "run": {"dir": folder / "run"},
        "model": {"path": str(folder / "model"), "precision": "bf16" if DEVICE.type == "cuda" else "fp32"},
        "diffusion": {"height_px": SIDE_PX, "width_px": SIDE_PX, "steps": STEPS, "guidance": GUIDANCE},
        "data": {"path": folder / "prompts.txt"},
        "task": {"reward": "jpeg"},
        "rollout": {"prompts_per_step": 1, "samples_per_prompt": SAMPLES},
        "checkpoint": {"keep": 0},
    }


def compare_groups(pipeline, folder, rounds):
    """Each goes from the prompt's text to bytes on the host. Ours has the trajectory there too."""
    blueprint = Blueprint(FlowSettings.of(load_config(settings_in(folder)), DTYPE))
    engine = FlowEngine(blueprint.build(DEVICE), Coders(blueprint, DEVICE), blueprint.settings)

    def ours(is_exact, **more):
        with computing_as(ModelConfig(path="unread", exact_logprobs=is_exact)):
            (drawn,) = asyncio.run(engine.draw(Order(prompt=PROMPT, seeds=range(SAMPLES), **more)))
        return drawn.pixels[:, 0]

    def theirs(seeds):
        size = {"height": SIDE_PX, "width": SIDE_PX, "num_images_per_prompt": len(seeds)}
        generators = [torch.Generator(DEVICE).manual_seed(seed) for seed in seeds]
        return pipeline(
            PROMPT, num_inference_steps=STEPS, guidance_scale=GUIDANCE, generator=generators, **size
        ).images

    drawn, expected = ours(True, is_held_out=True), np.array(theirs(range(SAMPLES)), float)  # Both warm up.
    print(
        f"Without noise, our pixels differ from diffusers' by {abs(drawn - expected).mean():.1f} of 255 on "
        f"average, and those of two seeds by {abs(expected[0] - expected[1]).mean():.1f}"
    )
    theirs([0])
    ways = {
        OURS: lambda: ours(True),
        "Milepost, model.exact_logprobs = false": lambda: ours(False),
        BATCHED: lambda: theirs(range(SAMPLES)),
        "diffusers, one image at a time": lambda: [theirs([seed]) for seed in range(SAMPLES)],
    }
    seconds = {name: [] for name in ways}
    for name in [*ways] * rounds:
        began = time.perf_counter()
        ways[name]()
        seconds[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(own) for name, own in seconds.items()}
    for name, own in seconds.items():
        print(
            f"{name}: {medians[name]:.2f} s ({min(own):.2f} to {max(own):.2f}), "
            f"{medians[BATCHED] / medians[name]:.2f}x the speed of diffusers' batch"
        )
    return medians[OURS] <= medians[BATCHED]


def time_steps(folder, steps):
    run = milepost.train(
        settings_in(folder), [f"run.steps={steps}", "lora.rank=32", "diffusion.window=[0, 2]"]
    )
    metrics, parts = read_metrics(run), ("rollout", "train", "update", "step")
    print(
        "With an adapter and 2 trained steps:",
        *(f"{part} {median_of(run, f'time/{part}'):.2f} s;" for part in parts),
    )
    gap, count = (
        function(row[f"logprob_gap/{key}"] for row in metrics)
        for function, key in ((max, "max"), (sum, "tokens"))
    )
    norms = ", ".join(f"{row['grad_norm']:.3g}" for row in metrics)
    print(f"The largest gap is {gap}, over {count} steps of samples. The gradients' norms are {norms}")
    if DEVICE.type == "cuda":
        print(f"The peak is {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="of training, or 0")
    arguments = parser.parse_args()
    print(describe_device(DEVICE, DTYPE, ["diffusers"]))
    with tempfile.TemporaryDirectory() as scratch:
        pipeline, folder = random_pipeline(arguments.tokenizer), Path(scratch)
        pipeline.save_pretrained(folder / "model")
        is_as_fast = compare_groups(pipeline, folder, arguments.rounds)
        del pipeline
        gc.collect()
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        if arguments.steps:
            time_steps(folder, arguments.steps)
    if not is_as_fast:
        sys.exit("A group is slower than diffusers' own batch")


if __name__ == "__main__":
    main()
