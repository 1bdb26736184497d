"""From whatever a reward returned to a Score."""

import math
import reprlib
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

from milepost.trace import Score


def to_score(result: object) -> Score:
    if result is None:
        return Score(None)
    if isinstance(result, Mapping) and result:
        return _sum_parts(result)
    if (number := _finite_number(result)) is not None:
        return Score(number)
    return Score(
        None,
        failure=f"The reward returned {_describe(result)}. "
        "It must return a finite number, a dict of finite numbers, or None.",
    )


def _sum_parts(result: Mapping[object, object]) -> Score:
    parts = {}
    for name, value in result.items():
        if (number := _finite_number(value)) is None:
            failure = f"The reward's part {name!r} is {_describe(value)}. Each part must be a finite number."
            return Score(None, failure=failure)
        parts[str(name)] = number
    return Score(math.fsum(parts.values()), parts)


def _finite_number(value: Any) -> float | None:
    if getattr(value, "ndim", None) == 0:  # A scalar of numpy, PyTorch or the like.
        value = value.item()
    return float(value) if isinstance(value, Real | Decimal) and math.isfinite(value) else None


def _describe(value: object) -> str:
    return f"{reprlib.repr(value)} ({type(value).__name__})"
