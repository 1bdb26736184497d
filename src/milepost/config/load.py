"""From a file or mapping and its overrides to a checked Config."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from milepost.config.adapters import ADAPTERS, placement_problems, table_problems
from milepost.config.datasets import DATASETS, dataset_problems, replacing_functions
from milepost.config.file import read_settings
from milepost.config.limits import limit_problems
from milepost.config.overrides import parse_override
from milepost.config.paths import anchor_paths
from milepost.config.problems import describe_problems, missing_key
from milepost.config.sections import DatasetConfig, RunConfig
from milepost.config.values import Section
from milepost.config.whole import Config
from milepost.errors import InputError

Source = str | os.PathLike[str] | Mapping[str, Any] | Config
Settings = dict[str, Any]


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
        origin, folder, run_dir, given = "the config", Path.cwd(), RunConfig().dir, source
    else:
        file = Path(os.path.expanduser(source))
        origin, folder, run_dir, given = str(file), file.parent, Path("runs", file.stem), read_settings(file)
    heading = f"{origin}{' with these overrides' if overrides else ''}"
    tables = list(map(parse_override, overrides))
    _check_limits(heading, given, *tables)
    settings, changes = _merge({"run": {"dir": run_dir}}, given), reduce(_merge, tables, dict[str, Any]())
    anchor_paths(settings, folder)
    anchor_paths(changes, Path.cwd())
    _check_limits(heading, _merge(settings, changes))  # Its paths now hold their folders' names.
    if ADAPTERS not in (whole := _merge(settings, changes)):
        return {"": _with_datasets(settings, changes, heading)}

    _refuse(heading, table_problems(whole[ADAPTERS], whole.get("lora") is not None))
    known = settings.get(ADAPTERS)
    new = [name for name in whole[ADAPTERS] if isinstance(known, dict) and name not in known]
    _refuse(heading, (f"There is no adapter {name}. The file has {', '.join(known or ())}." for name in new))
    configs = {}
    for name in whole[ADAPTERS]:
        # An override wins over all that the file says, and in either, an adapter's own setting wins.
        own = (_merge(_without(part, ADAPTERS), _table(part, ADAPTERS, name)) for part in (settings, changes))
        config = _with_datasets(next(own), next(own), f"the adapter {name} of {heading}")
        configs[name] = config.model_copy(
            update={"run": config.run.model_copy(update={"dir": config.run.dir / name})}
        )
    _refuse(heading, placement_problems(configs))
    return configs


def _with_datasets(settings: Settings, changes: Settings, heading: str) -> Config:
    """Each dataset is checked as if it were the run's only one. Its settings win as an adapter's do."""
    if (whole := _merge(settings, changes)).get(DATASETS) is None:
        return _validate(whole, heading)
    _refuse(heading, dataset_problems(whole[DATASETS]))
    datasets = {}
    for name in whole[DATASETS]:
        own = replacing_functions(_table(settings, DATASETS, name), whole[DATASETS][name])
        alone = reduce(_merge, [settings, own, changes, _table(changes, DATASETS, name)])
        if not _table(whole[DATASETS], name, "data").get("path"):
            raise _refusal(heading, [f'The dataset {name} has no data. Add data.path = "..." to its table.'])
        config = _validate(_without(alone, DATASETS, "weight", "eval"), f"the dataset {name} of {heading}")
        weight = whole[DATASETS][name].get("weight", 1)
        datasets[name] = DatasetConfig(weight=weight, data=config.data, task=config.task)
    return _validate(whole | {DATASETS: datasets}, heading)


def _validate(settings: Settings, heading: str) -> Config:
    data = settings.get("data", {})
    lacks_data = not settings.get(DATASETS) and isinstance(data, dict) and data.get("path") is None
    problems = [missing_key("data.path")] * lacks_data
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise _refusal(heading, describe_problems(error) + problems) from None
    _refuse(heading, problems)
    return config


def _check_limits(heading: str, *tables: object) -> None:
    _refuse(heading, islice(chain.from_iterable(map(limit_problems, tables)), 1))


def _table(settings: Settings, section: str, name: str) -> Settings:
    table = tables.get(name) if isinstance(tables := settings.get(section), dict) else None
    return table if isinstance(table, dict) else {}


def _without(settings: Settings, *names: str) -> Settings:
    return {name: value for name, value in settings.items() if name not in names}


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
