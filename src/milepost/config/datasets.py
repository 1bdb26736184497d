"""How a table in `[datasets]` is laid over `[data]` and `[task]`."""

from collections.abc import Iterator
from typing import Any

from milepost.config.values import TABLE_NAME

DATASETS = "datasets"
MAX_DATASETS = 256
FUNCTIONS = ("reward", "group_reward", "agent", "source")
_KEYS = "weight and the keys of [data] and [task], such as data.path and task.reward"


def dataset_problems(datasets: Any) -> Iterator[str]:
    if not isinstance(datasets, dict) or not 1 <= len(datasets) <= MAX_DATASETS:
        yield f"datasets must hold 1 to {MAX_DATASETS} tables, each under a line such as [datasets.math]."
        return
    for name, settings in datasets.items():
        if not isinstance(settings, dict):
            yield f"datasets.{name} is no dataset. Put a dataset's settings under a line like [datasets.a]."
            continue
        if not TABLE_NAME.fullmatch(name):
            yield f"The dataset {name!r} needs a name of up to 64 small letters, digits, - and _."
        for key, value in settings.items():
            if key == "weight":
                if type(value) not in (int, float) or not 1e-9 <= value <= 1e9:
                    yield f"datasets.{name}.weight is {value!r}, but must be a number from 1e-9 to 1e9."
            elif key not in ("data", "task") or not isinstance(value, dict):
                yield f"datasets.{name}.{key} is not a setting. A dataset takes {_KEYS}."


def replacing_functions(own: dict[str, Any], overridden: dict[str, Any]) -> dict[str, Any]:
    """A dataset that names any function takes none from `[task]`, which it could not unset."""
    if not any(map(overridden.get("task", {}).get, FUNCTIONS)):
        return own
    task = own.get("task")
    return own | {"task": dict.fromkeys(FUNCTIONS) | (task if isinstance(task, dict) else {})}
