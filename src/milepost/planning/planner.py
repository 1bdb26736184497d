"""From configs to a forecast. Models and data are read once, however many variants are planned."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import filterfalse

from milepost.assembly.adapters import check_sharing
from milepost.assembly.inputs import shape_of_run
from milepost.assembly.outline import Outline
from milepost.assembly.teachers import opening_teacher
from milepost.assembly.trainers import check_training
from milepost.config import Config
from milepost.config.distill import is_url
from milepost.errors import InputError, naming
from milepost.models import Architecture
from milepost.models.architecture import DecoderArchitecture
from milepost.planning.forecast import Forecast, forecast
from milepost.planning.hosts import place
from milepost.planning.lengths import read_lengths
from milepost.planning.machines import Machines
from milepost.planning.unread import Unread
from milepost.trainers.backends import backend_of


class Planner:
    def __init__(self, configs: Mapping[str, Config]) -> None:
        """Takes a config for each adapter, by its name, or else one with no name."""
        if any(config.diffusion for config in configs.values()):
            raise InputError(
                "`milepost plan` is for language models. `train` checks a diffusion run's memory."
            )
        model = next(iter(configs.values())).model
        self._configs, self._open = configs, cache(lambda path: Unread(path, model.trust_remote_code))
        self._model = self._open(model.path)
        self._shapes: dict[object, Architecture] = {}
        self._lengths = {}
        for name, config in configs.items():
            with naming("adapter", name):
                self._lengths[name] = read_lengths(config, self._model)

    def forecast(self, machines: Machines, variant: Mapping[str, Config] | None = None) -> Forecast:
        """A `variant` has the same model and data. Raises InputError for what a run would refuse."""
        outlines = {}
        for name, config in (variant or self._configs).items():
            with naming("adapter", name):
                outlines[name] = self._outline(name, config, machines)
        if len(outlines) > 1:
            check_sharing(self._model.architecture)
        return forecast(outlines, self._teachers(outlines), machines)

    def caveats(self, machines: Machines) -> Iterator[str]:
        """What a forecast assumes or leaves out."""
        yield from dict.fromkeys(own.assumption for own in self._lengths.values() if own.assumption)
        sglang = next(iter(self._configs.values())).sglang
        if sglang.urls and not machines.gpus:
            yield "The servers of sglang.urls are left out. Name their GPU with --gpu."
        elif sglang.urls:
            size = "" if machines.server_gpus else " --server-gpus says how many they have."
            yield f"The servers of sglang.urls are taken to be tensor-parallel over all their GPUs.{size}"
        if sglang.parallelism.attention_data > 1:
            yield "The copies of attention's weights that --attn-dp-size makes are left out."
        if any(config.distill and config.distill.has_served_teacher for config in self._configs.values()):
            yield "Served teachers are left out."
        if self._model.has_tower:
            yield "The vision tower, and what images take, are left out."
        if not isinstance(self._model.architecture, DecoderArchitecture):
            yield "This family is not on Milepost's decoder, so the estimates are rougher."

    def _outline(self, name: str, config: Config, machines: Machines) -> Outline:
        lengths = self._lengths[name]
        context = min(lengths.context_tokens, self._model.context_limit(config.rollout.max_context_tokens))
        check_training(self._model.architecture, config)
        if backend_of(config.train).needs_gpus and not machines.gpus:
            raise InputError(
                f'train.backend is "{config.train.backend}", which needs GPUs. Name one with --gpu.'
            )
        if (key := (config.lora, config.sglang)) not in self._shapes:  # Each takes a model to be built.
            self._shapes[key] = shape_of_run(config, self._model, context, not config.is_supervised)
        shape = replace(self._shapes[key], context_tokens=context)
        layout = place(config, shape, machines)
        return Outline(config, layout, shape, lengths.prompt_tokens, lengths.held_out_episodes)

    def _teachers(self, outlines: Mapping[str, Outline]) -> list[Architecture]:
        """Those that the run loads. Adapters share one, if their contexts are equal."""
        loaded = {}
        for outline in outlines.values():
            paths = outline.config.distill.teacher.values() if outline.config.distill else ()
            for path in filterfalse(is_url, paths):
                with opening_teacher(path, outline.layout):
                    loaded[path, outline.shape.context_tokens] = self._open(path).architecture
        return list(loaded.values())
