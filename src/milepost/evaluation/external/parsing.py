"""From an evaluator's line of JSON to results."""

import json
import reprlib
import sys
from typing import Any

from milepost.evaluation.results import Measured, NotMeasured, Result, Skipped

DEFAULT_NAME = "external"

_OUR_KEYS = ("step", "name", "lag_steps", "skipped")


def parse_results(line: str | None) -> list[Result]:
    """Raises NotMeasured if the line is not JSON. A bad value skips only its own set."""
    if line is None:
        raise NotMeasured("The evaluator gave no result: its standard output is empty.")
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        raise NotMeasured(f"The evaluator's last line, {reprlib.repr(line)}, is not JSON.") from None
    sets = value if isinstance(value, dict) and value else {DEFAULT_NAME: value}
    return [_parse_set(name, result) for name, result in sets.items()]


def _parse_set(name: str, result: Any) -> Result:
    given = result if isinstance(result, dict) else {"reward": result}
    numbers = {key: value for key, value in given.items() if key not in _OUR_KEYS}
    if "reward" not in numbers:
        return Skipped(name, f"The evaluator gave {reprlib.repr(result)}, which has no `reward`.")
    for key, value in numbers.items():
        if not _is_finite_number(value):
            return Skipped(name, f"The evaluator's `{key}` is {reprlib.repr(value)}, not a finite number.")
    return Measured(name, numbers)


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max
