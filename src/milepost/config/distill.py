"""The settings of on-policy distillation."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from milepost.config.values import URL, Name, Section

DEFAULT_TEACHER = "default"
TEACHER_TOKEN_VARIABLE = "MILEPOST_TEACHER_TOKEN"
MAX_TOP_K = 256


class DistillConfig(Section):
    teacher: dict[Name, Name] = Field(min_length=1)
    """A Hugging Face folder, a hub name or a server's URL, or a table of names and those."""
    teacher_key: Name = "teacher"
    """The column that names each example's [teacher](distillation.md); dots reach into nested values."""
    coef: float = Field(default=1.0, gt=0)
    """Weight of the reverse KL divergence from the teacher."""
    over: Literal["sampled", "student", "teacher", "union"] = "sampled"
    """Estimate it from the `sampled` token, or from the likeliest ids of one model or of both."""
    top_k: int = Field(default=16, ge=1, le=MAX_TOP_K)
    """How many of a model's likeliest ids that takes at each position."""
    timeout_s: float = Field(default=600.0, gt=0)
    """The run stops when a served teacher has not answered a request for this long."""

    @property
    def has_served_teacher(self) -> bool:
        return any(map(is_url, self.teacher.values()))

    @field_validator("teacher", mode="before")
    @classmethod
    def _one_is_the_default(cls, teacher: object) -> object:
        if not isinstance(teacher, str | dict) or teacher == {}:
            raise ValueError('must be a model or URL in quotes, or a table such as { math = "org/model" }')
        return {DEFAULT_TEACHER: teacher} if isinstance(teacher, str) else teacher

    @model_validator(mode="before")
    @classmethod
    def _urls_hold_no_secret(cls, table: object) -> object:
        """Before any other check, whose message would repeat the value."""
        teacher = table.get("teacher") if isinstance(table, dict) else None
        for place in teacher.values() if isinstance(teacher, dict) else [teacher]:
            if (
                isinstance(place, str)
                and is_url(place)
                and (set("@?#") & set(place) or not URL.fullmatch(place))
            ):
                raise ValueError(
                    'distill.teacher needs a URL like "http://host:30000", with no key, password or query, '
                    f"since the config is saved. Put the server's token in {TEACHER_TOKEN_VARIABLE}"
                )
        return table

    @model_validator(mode="after")
    def _each_setting_has_an_effect(self) -> Self:
        idle = {
            "top_k": self.over == "sampled" and 'while distill.over is "sampled"',
            "teacher_key": list(self.teacher) == [DEFAULT_TEACHER] and "without a table of teachers",
            "timeout_s": not self.has_served_teacher and "without a served teacher",
        }
        for key, reason in idle.items():
            if reason and getattr(self, key) != DistillConfig.model_fields[key].default:
                raise ValueError(f"distill.{key} has no effect {reason}. Remove it")
        return self


def is_url(teacher: str) -> bool:
    return "://" in teacher
