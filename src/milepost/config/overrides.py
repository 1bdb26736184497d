"""`section.key=VALUE` arguments, as tables of settings."""

import tomllib
from pathlib import Path
from typing import Any, Literal, get_origin

from milepost.config.adapters import ADAPTERS
from milepost.config.datasets import DATASETS
from milepost.config.keys import KEYS, plain_type
from milepost.errors import InputError


def parse_override(override: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    names = key.split(".")
    if not equals or not all(names):
        raise InputError(
            f"Cannot read the override {override!r}. Write section.key=VALUE without spaces, "
            "such as train.lr=1e-5."
        )
    table = {names[-1]: _parse_value(key, text)}
    for name in reversed(names[:-1]):
        table = {name: table}
    return table


def _parse_value(key: str, text: str) -> Any:
    while key.startswith((f"{ADAPTERS}.", f"{DATASETS}.")):
        key = key.split(".", 2)[-1]
    if key.startswith("data.chat_template_args.") and text.lower() in ("true", "false"):
        text = text.lower()  # As text, Python's spelling of false would be true in a template.
    try:
        # A second entry would be a setting on a further line, which must not vanish unseen.
        (value,) = tomllib.loads(f"value = {text}").values()
    except (ValueError, RecursionError):
        return text
    return text if _takes_text(key) and not isinstance(value, str) else value


def _takes_text(key: str) -> bool:
    kind = plain_type(KEYS[key].annotation) if key in KEYS else None
    return kind in (str, Path) or get_origin(kind) is Literal
