"""The algorithm's settings. Its name is a set of defaults for the others."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from milepost.config.diffusion import FLOW_ALGORITHMS
from milepost.config.values import Name, Section

Average = Literal["token", "sequence", "constant"]
Correction = Literal["truncate", "mask", "none"]
Estimator = Literal["k1", "k2", "k3"]
_BUILT_IN = {"advantage": ("grpo", "rloo", "reinforce++", "gae"), "loss": ("ppo", "gspo", "cispo")}
_BUILT_IN_FOR_FLOWS = {"advantage": ("grpo", "rloo"), "loss": ()}


class Recipe(NamedTuple):
    """The settings that a name decides, unless they are given."""

    advantage: str = "grpo"
    scale_advantages: bool = True
    loss: str = "ppo"
    average: Average = "token"
    clip_low: float = 0.2
    clip_high: float = 0.28
    kl_estimator: Estimator = "k3"
    length_penalty: float = 0.0
    correction: Correction = "truncate"
    replace_flat_groups: bool = False


_NAMED: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"length_penalty": 1.0, "replace_flat_groups": True},
    "dr_grpo": {"scale_advantages": False, "average": "constant", "clip_high": 0.2},
    "rloo": {"advantage": "rloo", "scale_advantages": False, "average": "constant", "kl_estimator": "k1"},
    "reinforce++": {"advantage": "reinforce++", "clip_high": 0.2, "kl_estimator": "k1"},
    "gspo": {"loss": "gspo", "average": "sequence"},
    "cispo": {"loss": "cispo"},
    "ppo": {"advantage": "gae", "clip_high": 0.2, "kl_estimator": "k1"},
    "distill": {"advantage": "none"},
    "sft": {"advantage": "uniform", "loss": "likelihood", "correction": "none"},
    "flow_grpo": {"clip_low": 1e-4, "clip_high": 1e-4},
    "nft": {},
}
_CLIPS: dict[str, dict[str, Any]] = {
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"clip_low": 1.0, "clip_high": 4.0},
}
"""They go with the loss under any name, since one's range would be senseless for another."""


class AlgorithmConfig(Section):
    # What the name decides stays None, even in a run's saved config, so that another name still decides it.
    name: Literal[
        "grpo",
        "dapo",
        "dr_grpo",
        "rloo",
        "reinforce++",
        "gspo",
        "cispo",
        "ppo",
        "distill",
        "sft",
        "flow_grpo",
        "nft",
    ] = "grpo"
    """The [algorithm](algorithms.md), which decides each setting here that is unset."""
    advantage: Name | None = None
    """`grpo`, `rloo`, `reinforce++`, `gae` with a critic, or your own as `file.py:function`."""
    scale_advantages: bool | None = None
    """Divide advantages by their standard deviation: the batch's for `reinforce++` and `gae`."""
    discount: float = Field(default=1.0, ge=0, le=1)
    """`gae`: what is left of a reward for each sampled token that comes before it."""
    gae_lambda: float = Field(default=1.0, ge=0, le=1)
    """`gae`: at 1 the critic is only a baseline. Below that, its values stand in for distant rewards."""
    critic_lr: float | None = Field(default=None, gt=0)
    """`gae`: the critic's learning rate. Unless given, five times `train.lr`."""
    loss: Name | None = None
    """`ppo`, `gspo`, `cispo`, or your own as `file.py:function`."""
    average: Average | None = None
    """What counts equally: each `token`, each `sequence`, or each token over a `constant` length."""
    clip_low: float | None = Field(default=None, ge=0, le=1)
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: float | None = Field(default=None, ge=0)
    """The probability ratio is clipped above at 1 plus this."""
    kl_coef: float = Field(default=0.0, ge=0)
    """Weight of the KL divergence from the starting model, which is loaded only when this is above 0."""
    kl_estimator: Estimator | None = None
    """`k1` is taken from the reward. `k2` and `k3` are added to the loss."""
    entropy_coef: float = Field(default=0.0, ge=0)
    """Weight of a bonus for each token's entropy."""
    length_penalty: float | None = Field(default=None, ge=0)
    """The reward that an episode loses for using all the tokens that it may."""
    length_penalty_share: float = Field(default=0.2, gt=0, le=1)
    """The penalty grows from 0 over this last share of those tokens."""
    correction: Correction | None = None
    """For tokens from other weights: `truncate` their importance weights if unset, `mask` them, or `none`."""
    correction_limit: float = Field(default=2.0, gt=1)
    """`truncate` caps a weight at this. `mask` leaves out a token that is off by more than this factor."""

    @property
    def recipe(self) -> Recipe:
        given = {key: value for key, value in self if key in Recipe._fields and value is not None}
        named = _NAMED[self.name]
        return Recipe(**named | _CLIPS.get(self.loss or named.get("loss", ""), {}) | given)

    @property
    def has_critic(self) -> bool:
        return self.recipe.advantage == "gae"

    def own(self, key: Literal["advantage", "loss"]) -> str | None:
        """The setting, if it names a user's function."""
        setting: str | None = getattr(self, key)
        return setting if setting and ":" in setting else None

    def idle_settings(self) -> dict[str, str]:
        """Those that would have no effect, with the reason."""
        idle = {
            "scale_advantages": self.own("advantage") and "with your own algorithm.advantage",
            "clip_low": self.own("loss") and "with your own algorithm.loss",
            "clip_high": self.own("loss") and "with your own algorithm.loss",
            "kl_estimator": not self.kl_coef and "without algorithm.kl_coef",
            "length_penalty_share": not self.recipe.length_penalty and "without algorithm.length_penalty",
            **dict.fromkeys(
                ["discount", "gae_lambda", "critic_lr"], not self.has_critic and "without a critic"
            ),
        }
        if self.name == "sft":
            acting = {"name", "average", "entropy_coef", "loss" if self.own("loss") else ""}
            idle = {key: 'under "sft"' for key in AlgorithmConfig.model_fields if key not in acting}
        elif self.name == "distill":
            of_rewards = ("advantage", "scale_advantages", "loss", "clip_low", "clip_high", "length_penalty")
            idle |= dict.fromkeys(of_rewards, 'under "distill", which learns from no reward')
        return {key: reason for key, reason in idle.items() if reason}

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        built_in = _BUILT_IN_FOR_FLOWS if self.name in FLOW_ALGORITHMS else _BUILT_IN
        for key, names in built_in.items():
            setting = getattr(self, key)
            if setting and setting not in names and ":" not in setting and key not in self.idle_settings():
                choice = f"Give one of {', '.join(names)}, or" if names else "Leave it out, or give"
                raise ValueError(f'algorithm.{key} is "{setting}". {choice} "file.py:function"')
        return self

    @model_validator(mode="after")
    def _choices_go_together(self) -> Self:
        recipe = self.recipe
        scales_groups = recipe.scale_advantages and recipe.advantage in ("grpo", "rloo")
        if self.kl_coef and recipe.kl_estimator == "k1" and scales_groups:
            raise ValueError(
                'algorithm.kl_estimator is "k1", which a group of equal rewards would scale to full size '
                'whatever algorithm.kl_coef is. Use "k3", or set algorithm.scale_advantages to false'
            )
        if self.name == "distill" and recipe.kl_estimator == "k1":
            raise ValueError('algorithm.kl_estimator is "k1", which acts through a reward. Use "k3"')
        if self.name == "sft" and self.average == "constant":
            raise ValueError(
                'algorithm.average is "constant", but "sft" has no limit on a reply to divide by'
            )
        return self

    @model_validator(mode="after")
    def _each_setting_has_an_effect(self) -> Self:
        for key, reason in self.idle_settings().items():
            if getattr(self, key) != AlgorithmConfig.model_fields[key].default:
                raise ValueError(f"algorithm.{key} has no effect {reason}. Remove it")
        return self
