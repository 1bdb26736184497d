"""The pipeline and the data, checked against each other without loading any weights."""

import os
from collections.abc import Mapping, Sequence

from milepost.assembly.inputs import read_datasets
from milepost.config import Config, DataFile
from milepost.content import images_in
from milepost.data import Dataset, describe_skipped
from milepost.diffusion.blueprint import Blueprint
from milepost.diffusion.trace import caption_of
from milepost.errors import InputError
from milepost.observe import Progress
from milepost.runtime.tracebacks import user_traceback
from milepost.runtime.user_code import load_function
from milepost.trace import Example

Examples = Mapping[DataFile, Sequence[Example]]


def with_its_model(config: Config) -> Config:
    """Calls a `model.path` that is a function, which may well train a model of its own."""
    if ".py:" not in (setting := config.model.path) or os.path.exists(setting):
        return config
    function = load_function("model.path", setting)
    try:
        path = function()
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f'model.path: "{setting}" failed:\n{user_traceback(error)}') from None
    if not isinstance(path, str | os.PathLike):
        raise InputError(f'model.path: "{setting}" must return a folder or a hub name, not {path!r:.80}.')
    name = os.path.abspath(path) if os.path.exists(path) else os.fspath(path)
    return config.model_copy(update={"model": config.model.model_copy(update={"path": name})})


def read_captions(
    config: Config, files: Sequence[DataFile], blueprint: Blueprint, progress: Progress, with_images: bool
) -> Examples:
    datasets = read_datasets(config, files, captions=True, wants_images=with_images)
    for dataset in datasets.values():
        if dataset.skipped:
            progress.warn(describe_skipped(dataset.path, dataset.skipped))
        for example in dataset.examples:
            _check(dataset, example, blueprint.family.size[0] if with_images else None)
    return {file: dataset.examples for file, dataset in datasets.items()}


def _check(dataset: Dataset, example: Example, frames: int | None) -> None:
    where = f"{dataset.path}, {example.where}"
    if len(example.messages) != 1 or not caption_of(example).strip():
        raise InputError(
            f"{where}: a diffusion model's prompt is one text, not a conversation. Give only that."
        )
    if frames is None or (count := len(images_in(example.messages))) == frames:
        return
    if not count:
        raise InputError(
            f'{where}: "sft" learns from images, and this row has none. Give it one, or set '
            f"data.image_key to the images' column. The columns are: {', '.join(dataset.columns)}."
        )
    raise InputError(
        f"{where}: the row has {count} image{'s' * (count > 1)}, but a sample has {frames} "
        f"frame{'s' * (frames > 1)}. Give an image for each frame, or for a video set diffusion.frames."
    )
