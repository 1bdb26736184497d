"""The mode that hands a model folder to a user's function or command."""

import asyncio
from pathlib import Path

from milepost.config import EvalConfig
from milepost.evaluation.deadline import Deadline
from milepost.evaluation.external.parsing import DEFAULT_NAME, parse_results
from milepost.evaluation.external.program import Program, function_command
from milepost.evaluation.results import NotMeasured, Result, describe_error
from milepost.evaluation.snapshots import Snapshots
from milepost.runtime import LocalProcess

_POLL_S = 0.05


class External:
    in_background = True
    names = (DEFAULT_NAME,)

    def __init__(self, config: EvalConfig, snapshots: Snapshots, logs: Path) -> None:
        self._config, self._snapshots, self._logs = config, snapshots, logs

    async def hold_weights(self, step: int) -> None:
        await self._snapshots.take(step)

    async def run(self, step: int, deadline: Deadline) -> list[Result]:
        async with self._snapshots.use(step, deadline) as folder:
            try:
                return await _results_of(Program(self._command(folder), self._logs / folder.name), deadline)
            except OSError as error:
                raise NotMeasured(f"Running the evaluator failed: {describe_error(error)}") from error

    async def close(self) -> None:
        await self._snapshots.close()

    def _command(self, folder: Path) -> list[str]:
        if self._config.function:
            return [*function_command(self._config.function), str(folder)]
        return [argument.replace("{folder}", str(folder)) for argument in self._config.command]


async def _results_of(program: Program, deadline: Deadline) -> list[Result]:
    try:
        await _run_to_success(program.process, deadline)
        return parse_results(program.last_line())
    except NotMeasured as reason:
        raise NotMeasured(f"{reason}{program.describe_output()}") from None


async def _run_to_success(process: LocalProcess, deadline: Deadline) -> None:
    try:
        status = await deadline.run("The evaluator", lambda: _exit_status(process))
    finally:
        ending = await asyncio.to_thread(process.end)
    if status != 0:
        raise NotMeasured(f"The evaluator ended with {ending}.")


async def _exit_status(process: LocalProcess) -> int:
    while (status := process.poll()) is None:
        await asyncio.sleep(_POLL_S)
    return status
