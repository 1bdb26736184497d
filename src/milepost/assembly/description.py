"""What a run says of itself at its start."""

from collections.abc import Sequence

from milepost import hardware
from milepost.algorithms import describe_recipe
from milepost.assembly.inputs import Inputs
from milepost.assembly.layout import Layout, Site
from milepost.assembly.plan import Plan
from milepost.assembly.summary import summarise
from milepost.config import Config, DataFile
from milepost.config.distill import DistillConfig
from milepost.content import images_in
from milepost.data import Dataset
from milepost.data.listing import listing
from milepost.data.row import is_empty
from milepost.engines.fleet import Fleet
from milepost.models.general.architecture import describe_path
from milepost.models.lora.targets import describe_adapter
from milepost.models.quantisation.selection import describe_quantisation
from milepost.models.vision.processor import ImageProcessor
from milepost.runtime.workers import Place, Slot
from milepost.trainers import Trainer


def describe_run(plan: Plan, fleet: Fleet, trainer: Trainer) -> str:
    config, start, inputs, layout = plan.config, plan.start, plan.inputs, plan.layout
    data = "; and on ".join(_describe_data(config, file, inputs) for file in config.training_files)
    cache = f"{fleet.router.cache_tokens} tokens of cache, " if config.rolls_out else ""
    is_ours = not layout.cluster and config.rollout.backend == "native"
    lines = [
        f"Training {config.model.path} on {data}.",
        f"{describe_trainer(layout)}, {cache}{trainer.budget.tokens} tokens per micro-batch.",
        summarise(plan.outline, trainer.budget, fleet.router.cache_tokens if config.rolls_out else 0),
        not layout.cluster and hardware.describe_limits(config.model),
        describe_recipe(config.algorithm, config.train.updates_per_step),
        config.is_supervised and _describe_unread([inputs.datasets[file] for file in config.training_files]),
        config.distill and _describe_distillation(config.distill),
        trainer.description or describe_path(inputs.architecture),
        describe_quantisation(inputs.architecture, layout.device if is_ours else None),
        describe_adapter(inputs.architecture, [spec.name for spec in trainer.source.specs], config.train.lr),
        describe_engines(config, layout.rollout),
        config.rollout.replay and f"Replaying {config.rollout.replay}, with no engine and no evaluation.",
        start.step and f"Resuming after step {start.step}.",
        f"Results go to {config.run.dir}",
    ]
    return "\n".join(line for line in lines if isinstance(line, str))


def describe_trainer(layout: Layout) -> str:
    if layout.trainer_is_here:
        return hardware.describe(layout.device, layout.dtype)
    return f"{len(layout.trainer)} trainer ranks on {describe_places(layout.trainer)}"


def describe_engines(config: Config, site: Site) -> str | None:
    """If they are outside this process."""
    engines = f"Engine processes: {len(site.slots)} on {describe_places(site.slots)}"
    return (
        site.transport
        and f"{engines if site.slots else ', '.join(config.sglang.urls)}, updated by {site.transport}."
    )


def _describe_data(config: Config, file: DataFile, inputs: Inputs) -> str:
    data, examples, share = inputs.datasets[file], inputs.examples(file), config.share_of(file.dataset)
    if config.is_supervised:
        tokens = sum(episode.trace.sampled_tokens for episode in inputs.demonstrations[file])
        epochs = share * config.run.steps * config.rollout.prompts_per_step / len(examples)
        replies = f"{tokens:,} tokens of replies from {data.label_key!r}"
        text = f"{len(examples)} rows for {epochs:.3g} epochs, with {replies}"
    else:
        labels = f"labels from {data.label_key!r}" if data.label_key else "no label column"
        text = f"{len(examples)} prompts, with {labels}"
    if isinstance(inputs.architecture.vision, ImageProcessor):
        pictured = sum(bool(images_in(example.messages)) for example in examples)
        text += f", and images{f' from {data.image_key!r}' if data.image_key else ''} in {pictured} of them"
    return f"{file.dataset} for {100 * share:.3g}% of the groups: {text}" if file.dataset else text


def _describe_distillation(config: DistillConfig) -> str:
    whose = {"union": "both models'", "student": "the student's", "teacher": "the teacher's"}.get(config.over)
    ids = f"{whose} {config.top_k} likeliest ids" if whose else "each sampled token"
    return f"Distilling from {' and '.join(dict.fromkeys(config.teacher.values()))}, over {ids}."


def _describe_unread(datasets: Sequence[Dataset]) -> str | None:
    """Nothing else of a supervised run would use them."""
    keys = dict.fromkeys(
        key
        for data in datasets
        for example in data.examples
        for key, cell in example.metadata.items()
        if not is_empty(cell)
    )
    unread = [key for key in keys if key != "reference_reply"]
    return f"These columns are not learnt from: {listing(unread)}." if unread else None


def describe_places(slots: Sequence[Slot]) -> str:
    """Machine by machine, or only their number where there are many."""
    gpus: dict[str, dict[str, None]] = {}
    for address, names in (slot.place for slot in slots):
        gpus.setdefault(address, {}).update(dict.fromkeys(names))
    places = [str(Place(address, tuple(names))) for address, names in gpus.items()]
    return " and ".join(places) if len(places) <= 2 else f"{len(places)} machines"
