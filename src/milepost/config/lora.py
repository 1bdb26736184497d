"""The settings of a low-rank adapter."""

from typing import Annotated

from pydantic import Field, field_validator

from milepost.config.values import Converted, Name, Section

LORA_LR = 1e-5
"""An adapter learns best at about ten times the whole model's rate (Schulman et al., LoRA Without Regret)."""


class LoraConfig(Section):
    rank: int = Field(default=16, ge=1, le=1024)
    """Of each matrix's update. With this section, only an [adapter](lora.md) is trained."""
    alpha: float = Field(default=32.0, gt=0)
    """The update is multiplied by `alpha / rank`."""
    targets: Annotated[tuple[Name, ...], Converted] | None = None
    """Ends of matrices' names, such as `q_proj`, and `experts` for routed experts. Unless given, all."""

    @field_validator("targets")
    @classmethod
    def _something_is_trained(cls, targets: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if targets == ():
            raise ValueError("must name a matrix. To train all, leave it out")
        return targets
