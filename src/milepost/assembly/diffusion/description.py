"""What a diffusion model's run says of itself at its start."""

from milepost.assembly.description import describe_engines, describe_trainer
from milepost.assembly.diffusion.inputs import Examples
from milepost.assembly.layout import Layout
from milepost.assembly.opening import Opened
from milepost.diffusion.blueprint import Blueprint
from milepost.diffusion.trainer.protocol import TrainerSettings


def describe_run(
    run: Opened, layout: Layout, blueprint: Blueprint, settings: TrainerSettings, examples: Examples
) -> str:
    config, (frames, height, width) = run.config, blueprint.family.size
    rows = sum(len(examples[file]) for file in config.training_files)
    size = f"{width} x {height} pixels" + f" in {frames} frames" * (frames > 1)
    values = sum(tensor.numel() for tensor in blueprint.hollow.trained())
    trained = f"{values:,} values of {'an adapter' if config.lora else 'the transformer'}"
    recomputed = ", with recomputed layers" * bool(settings.train.recompute_activations)
    batch = f"{config.rollout.prompts_per_step} prompts x {config.rollout.samples_per_prompt} samples"
    lines = [
        f"Training {config.model.path}, a {blueprint.family.pipeline}, by {config.algorithm.name} on {rows} "
        f"{'prompts' if config.rolls_out else 'rows'}, at {size}.",
        f"{describe_trainer(layout)}. It trains {trained}, at a rate of {config.train.lr:g}{recomputed}.",
        config.rolls_out and f"A step is {batch}. Each takes {_describe_denoising(blueprint)}.",
        describe_engines(config, layout.rollout),
        run.start.step and f"Resuming after step {run.start.step}.",
        f"Results go to {config.run.dir}",
    ]
    return "\n".join(line for line in lines if isinstance(line, str))


def _describe_denoising(blueprint: Blueprint) -> str:
    config, scale = blueprint.settings.diffusion, blueprint.design.guidance
    guidance, window = f"guidance {scale:g}" if scale > 1 else "no guidance", config.trained_steps
    return f"{config.steps} denoising steps with {guidance}, of which {window[0]} to {window[-1]} are trained"
