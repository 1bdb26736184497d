"""Refuses an external evaluator that could never run, before any weights load."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from milepost.config import EvalConfig
from milepost.errors import InputError
from milepost.evaluation.external.program import Program, function_command

_IMPORT_S = 300


def check_external(config: EvalConfig) -> None:
    if config.function:
        _check_function(config.function)
    elif not shutil.which(program := config.command[0]):
        raise InputError(
            f"eval.command: {program!r} is not found, or is not executable. Give the program and each "
            "argument as separate strings, and start a path from the config's folder with ./"
        )
    for script in map(Path, config.command):
        if script.is_absolute() and script.suffix in (".py", ".sh") and not script.exists():
            raise InputError(f"eval.command: there is no file {script}.")


def _check_function(setting: str) -> None:
    with TemporaryDirectory() as folder:
        program = Program(function_command(setting), Path(folder, "check"))
        try:
            ending = program.process.end(grace_s=_IMPORT_S)
        finally:
            program.process.end()  # After an interrupt.
        if program.process.poll() == 1:
            raise InputError(f"eval.function: cannot use {setting}. {program.errors()}")
        if program.process.poll() != 0:
            raise InputError(
                f"eval.function: importing {setting} crashed, or took over {_IMPORT_S} s. "
                f"It ended with {ending}.\n{program.errors()}".rstrip()
            )
