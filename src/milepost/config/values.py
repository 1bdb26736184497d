"""The kinds of value that settings take, and what all sections have in common."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, Strict

MAX_KEPT_TOKENS = 1024
"""Top-p and top-k keep at most this many ids per token, because the trace stores them all."""
TABLE_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
"""An adapter's or a dataset's. It serves in a dotted key, and as a folder's on any file system."""
URL = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/\S*)?")
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-6, 1e6
"""Far beyond these, scaled logits overflow or vanish in fp32."""


def _check_temperature(temperature: float) -> float:
    if temperature and not _MIN_TEMPERATURE <= temperature <= _MAX_TEMPERATURE:
        raise ValueError(f"must be 0 for greedy, or from {_MIN_TEMPERATURE:g} to {_MAX_TEMPERATURE:g}")
    return temperature


def _check_name(name: object) -> object:
    if name == "":
        raise ValueError("must not be empty")
    if isinstance(name, str) and any(character < " " for character in name):
        raise ValueError(
            "must not hold a control character. A backslash in double quotes starts an escape: "
            "use single quotes or forward slashes"
        )
    return name


def _check_table(table: dict[str, Any]) -> dict[str, Any]:
    try:
        tomli_w.dumps(table)
    except TypeError:
        raise ValueError("must hold only what TOML can: text, numbers, booleans, lists, tables") from None
    return table


# Types are strict, so that `true` is never read as 1. TOML has no paths or tuples: those are converted.
Converted = Strict(False)
Name = Annotated[str, BeforeValidator(_check_name)]
Location = Annotated[Path, Converted, BeforeValidator(_check_name), PlainSerializer(str)]
Gpus = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Converted]
Temperature = Annotated[float, AfterValidator(_check_temperature)]
Words = Annotated[tuple[str, ...], Converted]
Table = Annotated[dict[str, Any], AfterValidator(_check_table)]
LowPrecision = Literal["fp8", "int4", "mxfp8", "mxfp4", "nvfp4"]
DecayRate = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    # A validator's message continues a sentence that starts with the setting and its value.
    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
