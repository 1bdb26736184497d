"""How files and folders say which step they hold."""

import json
import re
from pathlib import Path

_MODEL_LABEL = "milepost.json"


def step_name(step: int) -> str:
    return f"step-{step:06}"


def list_steps(folder: Path, suffix: str = "") -> dict[int, Path]:
    """What `folder` holds under a `step_name` and `suffix`, oldest first."""
    pattern = re.compile(rf"step-(\d+){re.escape(suffix)}")
    found = {int(match[1]): path for path in folder.glob("step-*") if (match := pattern.fullmatch(path.name))}
    return dict(sorted(found.items()))


def write_model_step(model: Path, step: int) -> None:
    (model / _MODEL_LABEL).write_text(json.dumps({"step": step}) + "\n")


def read_model_step(model: Path) -> int | None:
    try:
        return int(json.loads((model / _MODEL_LABEL).read_bytes())["step"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
