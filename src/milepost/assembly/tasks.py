"""Starts each dataset's task."""

from collections.abc import Iterable
from contextlib import ExitStack

from milepost.assembly.layout import Layout
from milepost.config import Config, DataFile, TaskConfig
from milepost.errors import naming
from milepost.observe import Progress
from milepost.tasks.task import Task


def open_tasks(
    config: Config, files: Iterable[DataFile], layout: Layout, progress: Progress, stack: ExitStack
) -> dict[str, Task]:
    """By dataset. Those with equal settings share one, and so its reward workers."""
    opened, tasks = dict[TaskConfig, Task](), {}
    for name, _ in files:
        if (own := config.dataset(name).task) not in opened:
            with naming("dataset", name):
                task = Task(own, config.sandbox, progress.warn, layout.cluster, config.needs_reward)
                opened[own] = stack.enter_context(task)
        tasks[name] = opened[own]
    return tasks
