"""The data, tokenizer and sampling settings, checked against each other without loading any weights."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path

from milepost.checkpoints.model_folder import write_model
from milepost.config import Config, DataConfig, RolloutConfig
from milepost.content import images_in
from milepost.data import Dataset, Skipped, describe_skipped, read_examples
from milepost.data.images import sign_of_an_image
from milepost.engines import Sampling
from milepost.errors import InputError
from milepost.models import Pretrained
from milepost.models.lora.targets import adapted
from milepost.models.vision.processor import ImageProcessor
from milepost.observe import Progress
from milepost.observe.text import json_line
from milepost.sessions.codec import Codec
from milepost.sessions.demonstrations import Demonstrator, encode_demonstrations
from milepost.sessions.prompts import Prompt, encode_prompts, uses_template
from milepost.sessions.template import ChatTemplate
from milepost.tasks import needs_labels
from milepost.tasks.seat import Policy
from milepost.trace import Episode, Example, Ints
from milepost.trainers import Snapshot


class Inputs:
    def __init__(
        self, config: Config, datasets: Sequence[Dataset], progress: Progress, demonstrations: bool = False
    ) -> None:
        self.pretrained = pretrained = Pretrained.of(config.model)
        self.sampling, limit = (
            _sampling(config.rollout, pretrained, config.train.replay_routing),
            pretrained.context_limit(config.rollout.max_context_tokens),
        )
        tokenizer, vision = pretrained.tokenizer, pretrained.architecture.vision
        if isinstance(vision, ImageProcessor) and config.data.image_key is None:
            for dataset in datasets:
                _check_no_image_is_lost(dataset)
        self.prompts: dict[Path, list[Prompt]] = {}
        self.demonstrations: dict[Path, list[Episode]] = {}
        if demonstrations:
            template = ChatTemplate(tokenizer, config.data.chat_template_args, vision)
            writer = Demonstrator(template, uses_template(tokenizer, config.data), self.sampling.stop_tokens)
            self.demonstrations = {
                d.path: _demonstrate(d, pretrained, writer, limit, progress) for d in datasets
            }
            context = max(e.trace.longest_sequence for own in self.demonstrations.values() for e in own)
        else:
            self.prompts = {d.path: _encode(d, pretrained, config.data, limit, progress) for d in datasets}
            context = _context_needed(config, list(self.prompts.values()), limit)
        shape = dataclasses.replace(pretrained.architecture, context_tokens=context)
        self.architecture = adapted(pretrained, shape, config.lora, config.run.seed)
        variables = config.data.chat_template_args if config.data.chat_template else None
        codec = Codec(pretrained.tokenizer, variables, self.sampling.stop_tokens, self.architecture.vision)
        self.policy = Policy(codec, self.sampling, context, self.architecture.vocab_size)

    def examples(self, path: Path) -> list[Example]:
        """Those of a file that are in use."""
        used: Sequence[Prompt | Episode] = self.prompts.get(path) or self.demonstrations[path]
        return [each.example for each in used]

    def export(self, weights: Snapshot, folder: Path) -> dict[Path, str]:
        return write_model(
            self.pretrained, self.architecture.adapter, self.sampling.stop_tokens, weights, folder
        )


def read_datasets(config: Config, paths: Sequence[Path], demonstrations: bool = False) -> list[Dataset]:
    keys = config.data
    datasets = [
        read_examples(
            p,
            prompt_key=keys.prompt_key,
            label_key=keys.label_key,
            image_key=keys.image_key,
            demonstrations=demonstrations,
        )
        for p in dict.fromkeys(paths)
    ]
    if needs_labels(config.task) or any(dataset.label_key for dataset in datasets):
        for dataset in datasets:
            if dataset.label_key is None:
                raise InputError(
                    f"{dataset.path}: this run needs labels, and no column here looks like them. "
                    f"Rename one, or set data.label_key. The columns are: {', '.join(dataset.columns)}."
                )
    return datasets


def fingerprint(examples: Sequence[Example]) -> str:
    """Of the examples and not their tokens, because some templates write today's date."""
    digest = hashlib.blake2b(digest_size=16)
    for example in examples:
        content = [example.id, example.messages, example.label, example.tools, example.metadata]
        digest.update(json_line({"example": content}))
    return digest.hexdigest()


def _sampling(config: RolloutConfig, pretrained: Pretrained, replays_routing: bool) -> Sampling:
    size = pretrained.architecture.vocab_size
    if any(token >= size for token in config.stop_tokens):
        raise InputError(
            f"rollout.stop_tokens holds {max(config.stop_tokens)}, but the model's last id is {size - 1}."
        )
    stop_tokens = pretrained.stop_tokens.union(config.stop_tokens)
    return Sampling(
        config.max_new_tokens,
        config.temperature,
        config.top_p,
        config.top_k,
        stop_tokens,
        config.stop_strings,
        records_routes=replays_routing and pretrained.architecture.mixture is not None,
    )


def _encode(
    dataset: Dataset, pretrained: Pretrained, config: DataConfig, limit: int, progress: Progress
) -> list[Prompt]:
    prompts, unfit = encode_prompts(
        dataset, pretrained.tokenizer, config, limit, pretrained.architecture.vision
    )
    _report_skipped(dataset, unfit, len(prompts), progress)
    for prompt in prompts:
        _check_ids(dataset, prompt.example, prompt.tokens, pretrained)
    return prompts


def _demonstrate(
    dataset: Dataset, pretrained: Pretrained, demonstrator: Demonstrator, limit: int, progress: Progress
) -> list[Episode]:
    episodes, unfit = encode_demonstrations(dataset, demonstrator, limit)
    _report_skipped(dataset, unfit, len(episodes), progress)
    for episode in episodes:
        for span in episode.trace.spans():
            _check_ids(dataset, episode.example, span.tokens, pretrained)
    return episodes


def _report_skipped(dataset: Dataset, unfit: list[Skipped], left: int, progress: Progress) -> None:
    skipped = describe_skipped(dataset.path, dataset.skipped + unfit)
    if not left:
        raise InputError(
            f"{skipped}\nNo prompt is left. Mend or shorten them, or raise rollout.max_context_tokens."
        )
    if dataset.skipped or unfit:
        progress.warn(skipped)


def _check_ids(dataset: Dataset, example: Example, tokens: Ints, pretrained: Pretrained) -> None:
    if tokens.max() >= pretrained.architecture.vocab_size:
        raise InputError(
            f"{dataset.path}, {example.where}: the tokenizer gives id {tokens.max()}, "
            "which the model lacks. Use the model's own tokenizer, or resize its embedding."
        )


def _check_no_image_is_lost(dataset: Dataset) -> None:
    for example in dataset.examples:
        if not images_in(example.messages) and (sign := sign_of_an_image(example)):
            raise InputError(
                f"{dataset.path}, {example.where}: the model would be shown no image, though {sign}. "
                'Set data.image_key to the images\' column, or to "" if there are none. No video is taken.'
            )


def _context_needed(config: Config, datasets: list[list[Prompt]], limit: int) -> int:
    """Memory is planned for the longest sequence that this run can produce, not for the model's limit."""
    rollout, longest = config.rollout, max(len(prompt.tokens) for prompts in datasets for prompt in prompts)
    needed = limit if config.task.has_sessions else min(limit, longest + rollout.max_new_tokens)
    if rollout.kv_cache_tokens and rollout.kv_cache_tokens < needed:
        raise InputError(
            f"rollout.kv_cache_tokens is {rollout.kv_cache_tokens}. Raise it to at least {needed}, "
            "which the longest prompt and its reply may take, or lower rollout.max_context_tokens."
        )
    return needed
