"""From a file or mapping and its overrides to a checked Config."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from milepost.config.adapters import ADAPTERS, placement_problems, table_problems
from milepost.config.file import read_settings
from milepost.config.overrides import parse_override
from milepost.config.paths import anchor_paths
from milepost.config.problems import describe_problems
from milepost.config.sections import Config, RunConfig
from milepost.config.values import Section
from milepost.errors import InputError

Source = str | os.PathLike[str] | Mapping[str, Any] | Config


def load_config(source: Source, overrides: Sequence[str] = ()) -> Config:
    """Read a TOML file, mapping or Config, apply `section.key=VALUE` overrides, and check the result.

    Relative paths start from the file's folder, or from the working directory if they are not in a file.
    Raises InputError with every problem found.
    """
    configs = load_runs(source, overrides)
    if "" not in configs:
        file = next(iter(configs.values())).run.dir / "config.toml"
        raise InputError(f"Only training takes [adapters]. Give one adapter's own config, such as {file}.")
    return configs[""]


def load_runs(source: Source, overrides: Sequence[str] = ()) -> dict[str, Config]:
    """Likewise, but with a config for each table in `[adapters]`, by name. Without any, the name is ""."""
    if isinstance(source, Mapping | Config):
        origin, folder = "the config", Path.cwd()
        settings = _merge({"run": {"dir": RunConfig().dir}}, source)
    else:
        file = Path(os.path.expanduser(source))
        origin, folder = str(file), file.parent
        settings = _merge({"run": {"dir": Path("runs", file.stem)}}, read_settings(file))
    changes = reduce(_merge, map(parse_override, overrides), dict[str, Any]())
    anchor_paths(settings, folder)
    anchor_paths(changes, Path.cwd())
    whole, heading = _merge(settings, changes), f"{origin}{' with these overrides' if overrides else ''}"
    if ADAPTERS not in whole:
        return {"": _validate(whole, heading)}

    _refuse(heading, table_problems(whole[ADAPTERS], whole.get("lora") is not None))
    configs = {}
    for name in whole[ADAPTERS]:
        # An override wins over all that the file says, and in either, an adapter's own setting wins.
        layers = [
            layer for part in (settings, changes) for layer in (part, part.get(ADAPTERS, {}).get(name, {}))
        ]
        own = reduce(_merge, layers)
        del own[ADAPTERS]
        config = _validate(own, f"the adapter {name} of {heading}")
        configs[name] = config.model_copy(
            update={"run": config.run.model_copy(update={"dir": config.run.dir / name})}
        )
    _refuse(heading, placement_problems(configs))
    return configs


def _validate(settings: dict[str, Any], heading: str) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise _refusal(heading, describe_problems(error)) from None


def _refuse(heading: str, problems: Iterable[str]) -> None:
    if problems := list(problems):
        raise _refusal(heading, problems)


def _refusal(heading: str, problems: Iterable[str]) -> InputError:
    return InputError("\n  ".join([f"Cannot use {heading}:", *problems]))


def _merge(base: object, change: Mapping[str, Any] | Section) -> dict[str, Any]:
    """`change` laid over `base`, table by table. Its tables are copied, so the caller's stay intact."""
    merged = dict(base) if isinstance(base, dict) else {}
    for name, value in dict(change).items():
        merged[name] = _merge(merged.get(name), value) if isinstance(value, Mapping | Section) else value
    return merged
