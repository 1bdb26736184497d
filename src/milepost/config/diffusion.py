"""The settings of a diffusion model's run, and which of the others apply to one."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Self

from pydantic import Field, model_validator

from milepost.config.values import Converted, DecayRate, Name, Section

FLOW_ALGORITHMS = ("flow_grpo", "nft")
FLOW_LR, FLOW_LORA_LR = 1e-5, 3e-4
"""The second is that of Flow-GRPO and DiffusionNFT."""
_MAX_STEPS = 1000
_USUAL_GUIDANCE = 4.5


class DiffusionConfig(Section):
    height_px: int | None = Field(default=None, ge=1)
    """Of an image or a frame. With this section, `model.path` is a [diffusion](diffusion.md) pipeline."""
    width_px: int | None = Field(default=None, ge=1)
    """Unless given, a side is the pipeline's own."""
    frames: int | None = Field(default=None, ge=1)
    """Of a video. Unless given, the pipeline's own."""
    steps: int = Field(default=10, ge=1, le=_MAX_STEPS)
    """Denoising steps for each sample that is trained on."""
    window: Annotated[tuple[Annotated[int, Field(ge=0)], int], Converted] | None = None
    """Of those, counted from 0, `[first, end)` are trained. Unless given, all but the last."""
    noise_level: float = Field(default=0.7, gt=0)
    """`flow_grpo`: the noise of the steps in the window. The others have none."""
    eval_steps: int | None = Field(default=None, ge=1, le=_MAX_STEPS)
    """Denoising steps in an evaluation, if not `steps`."""
    guidance: float | None = Field(default=None, ge=1)
    """The scale of classifier-free guidance, which is off at 1. Unless given, 4.5, and under `nft` 1."""
    negative_prompt: str = ""
    """What guidance steers away from."""
    max_prompt_tokens: int | None = Field(default=None, ge=1, le=512)
    """The large text encoder's length, at which prompts are cut. Unless given, the pipeline's own."""
    samples_per_pass: int = Field(default=16, ge=1)
    """The most images or videos in one forward pass, in an engine and in the trainer alike."""
    keep_fp32: Annotated[tuple[Name, ...], Converted] = ()
    """Parts of names, such as `norm_out`, whose modules compute in fp32 while the rest are in bf16."""
    nft_beta: float = Field(default=1.0, gt=0)
    """`nft`: how far the implicit positive and negative policies lie from the one that sampled."""
    nft_decay: DecayRate = 0.5
    """`nft`: the share of the sampling weights that each step keeps. It rises to this over 500 steps."""
    prompt_dropout: float = Field(default=0.1, ge=0, lt=1)
    """`sft`: the share of images that are learnt with an empty prompt, which guidance needs."""

    @property
    def trained_steps(self) -> range:
        return range(*self.window) if self.window else range(max(self.steps - 1, 1))

    def guidance_under(self, algorithm: str) -> float:
        return self.guidance or (1.0 if algorithm == "nft" else _USUAL_GUIDANCE)

    @model_validator(mode="after")
    def _window_holds_steps(self) -> Self:
        if self.window and not self.window[0] < self.window[1] <= self.steps:
            raise ValueError(
                f"diffusion.window is {list(self.window)}, but must be [first, end] with first below end, "
                f"and end at most diffusion.steps, which is {self.steps}"
            )
        return self


_OF_ANY_RUN = {
    "run": "dir steps seed trackers",
    "model": "path device precision exact_logprobs",
    "data": "path prompt_key label_key image_key",
    "task": "reward group_reward reward_timeout_s reward_workers",
    "rollout": "prompts_per_step",
    "algorithm": "name loss",
    "train": "ranks replicas gpus rank_timeout_s lr warmup_steps lr_schedule betas weight_decay "
    "max_grad_norm optimizer_* scratch_dir updates_per_step recompute_activations",
    "eval": "data every mode timeout_s function command",
    "diffusion": "*_px frames max_prompt_tokens samples_per_pass keep_fp32",
    **dict.fromkeys(["lora", "cluster", "checkpoint"], "*"),
}
_OF_SAMPLING = {
    "run": "saved_episodes",
    "rollout": "samples_per_prompt engines gpus take_turns engine_timeout_s",
    "algorithm": "advantage scale_advantages kl_coef",
    "train": "paused_state",
    "eval": "samples_per_prompt pass_reward gpus",
    "diffusion": "steps window eval_steps guidance negative_prompt",
    **dict.fromkeys(["schedule", "weights"], "*"),
}
_ACTING = {
    "flow_grpo": [_OF_ANY_RUN, _OF_SAMPLING, {"algorithm": "clip_*", "diffusion": "noise_level"}],
    "nft": [_OF_ANY_RUN, _OF_SAMPLING, {"diffusion": "nft_*"}],
    # The others serve `milepost eval`, which draws from the model that such a run has made.
    "sft": [_OF_ANY_RUN, {"diffusion": "prompt_dropout eval_steps guidance negative_prompt"}],
}


def idle_settings(algorithm: str, sections: Mapping[str, object]) -> Iterator[str]:
    """Those that differ from their defaults. A new setting is idle here until it is listed above."""
    for section, values in sections.items():
        acting = [pattern for table in _ACTING[algorithm] for pattern in table.get(section, "").split()]
        for name in values.model_dump(exclude_defaults=True) if isinstance(values, Section) else ():
            if not any(fnmatchcase(name, pattern) for pattern in acting):
                yield f"{section}.{name}"
