"""Chooses between a model's own weights and a shrunken copy, and runs every check."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast
from transformers.utils import logging

from milepost import hardware
from milepost.config import ModelConfig
from milepost.errors import InputError
from milepost.models import Architecture, Pretrained
from milepost.models.architecture import DecoderArchitecture
from milepost.models.files import ModelFiles
from milepost.models.general.architecture import GeneralArchitecture
from milepost.models.general.blueprint import Blueprint
from milepost.models.general.trials import FailedCheck, one_line
from milepost.models.pretrained import (
    architecture_of,
    open_tokenizer,
    read_blueprint,
    read_vision,
    stop_tokens_of,
)
from milepost.models.shrinking import VOCAB_SIZE, shrunken, shrunken_ids
from milepost.models.vision.processor import ImageProcessor, Vision
from milepost.runtime.quiet import without_progress_bars
from milepost.verification.checks import BYTES_PER_PARAMETER, Checks
from milepost.verification.report import Outcome, Report, Skipped
from milepost.verification.template import check_template

_USABLE_MEMORY = 0.8


def verify(config: ModelConfig, shrink: bool = False) -> Report:
    """Raises InputError if the model cannot even be read. A check that fails is in the report."""
    try:
        return _verify(config, shrink)
    except InputError as error:  # The command has no config.
        raise InputError(
            str(error)
            .removeprefix("model.path: ")
            .replace("model.device", "--device")
            .replace("model.image_args", "--image-args")
        ) from error


def _verify(config: ModelConfig, shrink: bool) -> Report:
    files, device = ModelFiles(config.path), hardware.choose_device(config)
    blueprint = read_blueprint(files, config.trust_remote_code)
    title = f"{config.path} ({blueprint.config.model_type})"
    vision = read_vision(files, blueprint, config.image_args)
    with without_progress_bars(logging), tempfile.TemporaryDirectory() as scratch:
        try:
            shape = architecture_of(blueprint, vision)
        except FailedCheck as failure:
            return Report(title, "A shrunken random copy.", [Outcome(failure.check, "FAIL", failure.reason)])
        except Exception as error:
            raise files.refusal(str(error)) from error
        why_shrunken = "as asked" if shrink else _why_shrunken(files, shape, device)
        folder, vision = config.path, shape.vision
        if why_shrunken:
            whole = shape.blueprint if isinstance(shape, GeneralArchitecture) else blueprint
            folder = str(_save_shrunken(whole, Path(scratch, "model")))
            if isinstance(vision, ImageProcessor):
                vision = vision.translated(partial(shrunken_ids, blueprint.config))
        try:
            checks = Checks(
                Pretrained(folder, config.trust_remote_code, vision=vision), device, Path(scratch)
            ).all()
        except Exception as error:
            if isinstance(error, InputError) and not why_shrunken:
                raise
            outcomes = [
                Outcome("loading", "FAIL", one_line(error).removeprefix(f"model.path: cannot use {folder}: "))
            ]
        else:
            outcomes = [_outcome(check, run) for check, run in checks.items()]
        outcomes.append(
            _outcome("chat template round trip", lambda: _template(files, blueprint, shape.vision))
        )

    weights = f"A shrunken random copy, {why_shrunken}" if why_shrunken else "Its own weights"
    path = "Milepost's decoder" if isinstance(shape, DecoderArchitecture) else "transformers' modules"
    subject = f"{weights}, on {path} and {hardware.describe(device, torch.float32)}."
    size = f"{shape.parameters / 1e9:.1f}B" if shape.parameters >= 1e9 else f"{shape.parameters / 1e6:.1f}M"
    return Report(f"{title}, {size} parameters", subject, outcomes, is_a_copy=bool(why_shrunken))


def _why_shrunken(files: ModelFiles, shape: Architecture, device: torch.device) -> str | None:
    if (needed := BYTES_PER_PARAMETER * shape.parameters) > _USABLE_MEMORY * hardware.free_bytes(device):
        return f"since the checks would take {needed / 2**30:.0f} GiB"
    return "since its folder has no weights" if files.is_bare() else None


def _save_shrunken(blueprint: Blueprint, folder: Path) -> Path:
    shrunken(blueprint).save_pretrained(folder)
    words = WordLevel({str(token): token for token in range(VOCAB_SIZE)}, unk_token="0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    return folder


def _template(files: ModelFiles, blueprint: Blueprint, vision: Vision) -> str:
    try:
        tokenizer: Any = open_tokenizer(files, blueprint.trusts_code, vision)
    except InputError:
        if not files.is_bare():
            raise
        raise Skipped("it has no tokenizer") from None
    return check_template(tokenizer, stop_tokens_of(files, blueprint, tokenizer), vision)


def _outcome(check: str, run: Callable[[], str]) -> Outcome:
    try:
        return Outcome(check, "pass", run())
    except Skipped as reason:
        return Outcome(check, "skip", str(reason))
    except Exception as error:
        return Outcome(check, "FAIL", one_line(error))
