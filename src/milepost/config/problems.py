"""Validation errors, in the words of the config file."""

import json
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from milepost.config.keys import KEYS, SECTIONS, nearest_key, nearest_section, plain_type

_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_KINDS = {
    bool: "true or false",
    int: "a whole number, such as 8",
    float: "a finite number, such as 0.5 or 1e-5",
    str: "text in quotes",
    Path: "a path in quotes",
    dict: "a table, such as { name = true }",
}


def describe_problems(error: ValidationError) -> list[str]:
    """One line per problem. Unknown names come first, since they are often why a key is missing."""
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    return list(dict.fromkeys(_describe(problem) for problem in problems))


def _describe(problem: ErrorDetails) -> str:
    value = problem["input"]
    unknown = problem["type"] in ("extra_forbidden", "invalid_key")
    match [str(part) for part in problem["loc"]]:
        case [] | [_] if problem["type"] == "value_error":
            return f"{problem['ctx']['error']}."
        case [name] if unknown:
            return _unknown_section(name, value) if isinstance(value, dict) else _outside_sections(name)
        case [section, name] if unknown:
            return _unknown_key(section, name)
        case [section]:
            return _bad_section(section, missing=problem["type"] == "missing")
        case [section, name] if problem["type"] == "missing":
            return missing_key(f"{section}.{name}")
        case location:
            return _bad_value(".".join(location[:2]), problem, is_item=len(location) > 2)


def _unknown_section(name: str, table: dict[Any, Any]) -> str:
    if section := nearest_section(name):
        return f"[{name}] is not a section. Did you mean [{section}]?"
    if table and (key := nearest_key(None, str(next(iter(table))))):
        return f"[{name}] is not a section. Did you mean {key}?"
    return f"[{name}] is not a section. The sections are {', '.join(SECTIONS)}."


def _outside_sections(name: str) -> str:
    if key := nearest_key(None, name):
        return f"{name} is not in a section. Did you mean {key}?"
    return f"{name} is not a setting. Settings belong to the sections {', '.join(SECTIONS)}."


def _unknown_key(section: str, name: str) -> str:
    key = nearest_key(section, name)
    guess = f" Did you mean {key}?" if key else ""
    # A guess from another section may be wrong, so the section's own keys are shown beside it.
    in_section = key is not None and key.startswith(f"{section}.")
    choices = "" if in_section else f" [{section}] takes {', '.join(SECTIONS[section].model_fields)}."
    return f"{section}.{name} is not a setting.{guess}{choices}"


def _bad_section(section: str, *, missing: bool) -> str:
    first_key = next(key for key in KEYS if key.startswith(f"{section}."))
    if missing:
        return missing_key(first_key)
    return f"{section} is a section, not a value. Set its keys, such as {first_key}."


def missing_key(key: str) -> str:
    section, _, name = key.partition(".")
    return f'{key} is missing. Add {name} = "..." under [{section}]. {KEYS[key].description}'


def _bad_value(key: str, problem: ErrorDetails, *, is_item: bool) -> str:
    context = problem.get("ctx", {})
    if problem["type"] == "value_error":
        rule = str(context["error"])
    elif bound := next((name for name in _BOUNDS if name in context), None):
        rule = f"{'each item ' if is_item else ''}must be {_BOUNDS[bound]} {context[bound]:g}"
    else:
        rule = f"must be {_describe_type(plain_type(KEYS[key].annotation))}"
    verb = "holds" if is_item and problem["type"] != "missing" else "is"
    return f"{key} {verb} {_show(problem['input'])}, but {rule}."


def _describe_type(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return " or ".join(map(_show, arguments))
    if origin is tuple:
        count = "" if ... in arguments else f" of {len(arguments)}"
        return f"a list{count} in [brackets], each item {_describe_type(plain_type(arguments[0]))}"
    return _KINDS[origin or kind]


def _show(value: object) -> str:
    if isinstance(value, str | bool | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return repr(value)
