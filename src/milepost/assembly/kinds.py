"""The one place that asks whether a model writes text or draws."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from milepost.assembly.evaluation import evaluate_text, for_evaluation
from milepost.assembly.run import Run
from milepost.assembly.training import assemble_text
from milepost.config import Config
from milepost.evaluation import Result


def assemble(configs: Mapping[str, Config]) -> AbstractContextManager[Sequence[Run[Any]]]:
    """Those that are not finished."""
    if not (config := next(iter(configs.values()))).diffusion:
        return assemble_text(configs)
    from milepost.assembly.diffusion.training import assemble_pipeline

    return assemble_pipeline(config)


def evaluate_model(config: Config) -> list[Result]:
    """Measures `model.path` on the held-out sets, or else on the training data."""
    if not (config := for_evaluation(config)).diffusion:
        return evaluate_text(config)
    from milepost.assembly.diffusion.evaluation import evaluate_pipeline

    return evaluate_pipeline(config)
