"""Checks a run's teachers against its student, and then loads those that are not served."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from milepost.assembly.inputs import Inputs
from milepost.assembly.layout import Layout
from milepost.config import Config
from milepost.config.distill import DistillConfig, is_url
from milepost.content import images_in
from milepost.data.row import Row
from milepost.errors import InputError
from milepost.hardware import free_bytes, make_current
from milepost.kernels import select_kernels
from milepost.models import Model, Pretrained
from milepost.teachers import Faculty, LocalTeacher, ServedTeacher, Teacher
from milepost.teachers.faculty import teacher_of
from milepost.teachers.vocabulary import check_pieces


@dataclass(frozen=True)
class Appointments:
    """Teachers that suit the student. No weights have been read."""

    config: Config
    inputs: Inputs
    layout: Layout
    opened: Mapping[str, Pretrained | ServedTeacher]
    """By path or URL."""

    @classmethod
    def of(
        cls, config: Config, inputs: Inputs, layout: Layout, warn: Callable[[str], None]
    ) -> "Appointments":
        opened: dict[str, Pretrained | ServedTeacher] = {}
        if distill := config.distill:
            shown_images = _check_examples(distill, config, inputs, warn)
            for place in dict.fromkeys(distill.teacher.values()):
                opened[place] = teacher = (
                    _open_served(place, distill, inputs)
                    if is_url(place)
                    else _open_local(place, config, inputs, layout, warn)
                )
                _check_fit(place, teacher, inputs, place in shown_images)
        return cls(config, inputs, layout, opened)

    def load(
        self, thread: Executor, make_room: Callable[[], None] | None, loaded: dict[tuple[str, int], Model]
    ) -> Faculty | None:
        """Runs that are given the same `loaded` share their teachers' weights."""
        if not (distill := self.config.distill):
            return None
        teachers: dict[str, Teacher] = {}
        for name, place in distill.teacher.items():
            if isinstance(opened := self.opened[place], ServedTeacher):
                teachers[name] = opened
                continue
            if (key := (place, self.inputs.architecture.context_tokens)) not in loaded:
                loaded[key] = self._build(opened)
            sees_images = _sees_images(opened, self.inputs)
            teachers[name] = LocalTeacher(
                place, loaded[key], self.config.train, thread, sees_images, make_room
            )
        return Faculty(distill, teachers, self.inputs.architecture.vocab_size)

    def _build(self, pretrained: Pretrained) -> Model:
        """On the GPU of the trainer's first rank."""
        layout, gpus = self.layout, self.layout.trainer[0].gpus if self.layout.trainer else ()
        device = torch.device("cuda", gpus[0]) if gpus else layout.device
        shape = replace(pretrained.architecture, context_tokens=self.inputs.architecture.context_tokens)
        if (needed := shape.parameters * layout.dtype.itemsize) > (free := free_bytes(device)):
            raise InputError(
                f"distill.teacher: {pretrained.name} needs {needed / 2**30:.1f} GiB, and {device} has "
                f"{free / 2**30:.1f} GiB left. Serve it on another GPU, and give its URL."
            )
        make_current(device)
        kernels = select_kernels(device, exact=self.config.model.exact_logprobs)
        model = pretrained.build(shape, kernels, layout.dtype, device).requires_grad_(False)
        model.load_towers()
        return model


def _check_examples(
    distill: DistillConfig, config: Config, inputs: Inputs, warn: Callable[[str], None]
) -> set[str]:
    """Returns the teachers that would be shown images."""
    idle, shown_images, has_column = set(distill.teacher), set(), False
    scores_held_out = config.eval and config.eval.temperature
    for file in (file for file in inputs.datasets if scores_held_out or file in config.training_files):
        for example in inputs.examples(file):
            try:
                idle.discard(name := teacher_of(distill, example))
            except ValueError as error:
                raise InputError(f"{file.path}, {example.where}: {error}.") from None
            has_column |= Row("", example.metadata).get(distill.teacher_key) is not None
            if images_in(example.messages):
                shown_images.add(distill.teacher[name])
    if idle and not any(task.source for task in config.training_tasks):
        complaint = f"No example names the teacher {' or '.join(sorted(idle))}"
        if not config.datasets and not has_column:
            raise InputError(
                f"{complaint}, and no row has a {distill.teacher_key!r}. Set distill.teacher_key."
            )
        warn(f"{complaint}.")
    return shown_images


def _open_served(url: str, config: DistillConfig, inputs: Inputs) -> ServedTeacher:
    opening = ServedTeacher.open(url, config.timeout_s, inputs.pretrained.tokenizer)
    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has an event loop already.
        return thread.submit(asyncio.run, opening).result()


@contextmanager
def opening_teacher(path: str, layout: Layout) -> Iterator[None]:
    """One that the run would load itself. What is wrong with it is no fault of `model.path`."""
    if layout.cluster:
        raise InputError(f"distill.teacher: on a cluster, serve {path} and give its URL.")
    try:
        yield
    except InputError as error:
        raise InputError(f"distill.teacher: {str(error).removeprefix('model.path: ')}") from error


def _open_local(
    path: str, config: Config, inputs: Inputs, layout: Layout, warn: Callable[[str], None]
) -> Pretrained:
    student = inputs.pretrained
    with opening_teacher(path, layout):
        teacher = Pretrained(path, config.model.trust_remote_code)
        if config.model.image_args and teacher.processor_files:
            teacher = Pretrained(path, config.model.trust_remote_code, config.model.image_args)
    ours, theirs = (
        {n: piece for piece, n in each.tokenizer.get_vocab().items()} for each in (student, teacher)
    )
    check_pieces(path, ours, theirs)
    if teacher.stop_tokens != student.stop_tokens:
        unheard = sorted(teacher.stop_tokens - inputs.sampling.stop_tokens)
        warn(
            f"The teacher {path} ends replies with the ids {sorted(teacher.stop_tokens)}, and the student "
            f"with {sorted(student.stop_tokens)}, so it may unlearn its own."
            + f" Add {unheard} to rollout.stop_token_ids."
            * bool(unheard)
        )
    return teacher


def _check_fit(
    place: str, teacher: Pretrained | ServedTeacher, inputs: Inputs, is_shown_images: bool
) -> None:
    limit = (teacher if isinstance(teacher, ServedTeacher) else teacher.architecture).context_tokens
    if limit < (needed := inputs.architecture.context_tokens):
        raise InputError(
            f"distill.teacher: {place} takes {limit} tokens, and this run's episodes may have {needed}. "
            f"Set rollout.max_context_tokens to {limit}."
        )
    if is_shown_images and not (isinstance(teacher, Pretrained) and _sees_images(teacher, inputs)):
        raise InputError(
            f"distill.teacher: {place} would be shown images. That needs a model folder or hub name, with "
            "the student's own image processor."
        )


def _sees_images(teacher: Pretrained, inputs: Inputs) -> bool:
    return bool(teacher.processor_files) and teacher.processor_files == inputs.pretrained.processor_files
