"""The data, tokenizer and sampling settings, checked against each other without loading any weights."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from milepost.checkpoints.model_folder import write_model
from milepost.config import Config, DataConfig, DataFile, RolloutConfig
from milepost.content import images_in
from milepost.data import Dataset, Skipped, describe_skipped, read_examples
from milepost.data.images import sign_of_an_image
from milepost.engines import Sampling
from milepost.engines.sglang.fp8 import fp8_refusals
from milepost.errors import InputError
from milepost.models import Pretrained
from milepost.models.lora.targets import adapted
from milepost.models.quantisation.selection import quantised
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
        self,
        config: Config,
        datasets: Mapping[DataFile, Dataset],
        progress: Progress,
        demonstrations: bool = False,
        takes_any_prompt: bool = False,
    ) -> None:
        self.datasets = datasets
        self.pretrained = pretrained = Pretrained.of(config.model)
        self.sampling, limit = (
            _sampling(config.rollout, pretrained, config.train.replay_routing),
            pretrained.context_limit(config.rollout.max_context_tokens),
        )
        tokenizer, vision = pretrained.tokenizer, pretrained.architecture.vision
        self.prompts: dict[DataFile, list[Prompt]] = {}
        self.demonstrations: dict[DataFile, list[Episode]] = {}
        contexts, codecs = [], {}
        for file, dataset in datasets.items():
            own = config.dataset(file.dataset)
            if isinstance(vision, ImageProcessor) and own.data.image_key is None:
                _check_no_image_is_lost(dataset)
            if demonstrations:
                template = ChatTemplate(tokenizer, own.data.chat_template_args, vision)
                writer = Demonstrator(template, uses_template(tokenizer, own.data), self.sampling.stop_tokens)
                self.demonstrations[file] = episodes = _demonstrate(
                    dataset, pretrained, writer, limit, progress
                )
                contexts.append(max(episode.trace.longest_sequence for episode in episodes))
            else:
                self.prompts[file] = prompts = _encode(dataset, pretrained, own.data, limit, progress)
                is_open = takes_any_prompt or own.task.has_sessions
                contexts.append(_context_needed(config.rollout, prompts, limit, is_open))
            if file.dataset not in codecs:
                variables = own.data.chat_template_args if own.data.chat_template else None
                codecs[file.dataset] = Codec(tokenizer, variables, self.sampling.stop_tokens, vision)
        shape = dataclasses.replace(pretrained.architecture, context_tokens=max(contexts))
        shape = adapted(pretrained, shape, config.lora, config.run.seed)
        self.architecture = quantised(pretrained, shape, config.model, config.rollout.precision)
        self.needs_staging = False
        """Whether the run's servers are SGLang's, and cannot start from `model.path` as it is."""
        if config.rollout.backend == "sglang" and not demonstrations:
            self.needs_staging = pretrained.is_fp8 or self.architecture.quantisation is not None
            for refusal in fp8_refusals(pretrained, self.architecture, config.sglang):
                raise InputError(refusal)
        self.policies = {
            name: Policy(codec, self.sampling, shape.context_tokens, shape.vocab_size)
            for name, codec in codecs.items()
        }

    def examples(self, file: DataFile) -> list[Example]:
        """Those that are in use."""
        used: Sequence[Prompt | Episode] = self.prompts.get(file) or self.demonstrations[file]
        return [each.example for each in used]

    def export(self, weights: Snapshot, folder: Path) -> dict[Path, str]:
        return write_model(
            self.pretrained, self.architecture.adapter, self.sampling.stop_tokens, weights, folder
        )


def read_datasets(
    config: Config, files: Sequence[DataFile], demonstrations: bool = False
) -> dict[DataFile, Dataset]:
    datasets = {}
    for file in dict.fromkeys(files):
        keys = config.dataset(file.dataset).data
        dataset = read_examples(
            file.path,
            prompt_key=keys.prompt_key,
            label_key=keys.label_key,
            image_key=keys.image_key,
            demonstrations=demonstrations,
        )
        if file.dataset:
            examples = [dataclasses.replace(example, dataset=file.dataset) for example in dataset.examples]
            dataset = dataclasses.replace(dataset, examples=examples)
        datasets[file] = dataset
    labelled = {file.dataset for file, dataset in datasets.items() if dataset.label_key}
    for (name, path), dataset in datasets.items():
        if dataset.label_key is None and (name in labelled or needs_labels(config.dataset(name).task)):
            raise InputError(
                f"{path}: this run needs labels, and no column here looks like them. "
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
        check_ids(dataset, prompt.example, prompt.tokens, pretrained)
    return prompts


def _demonstrate(
    dataset: Dataset, pretrained: Pretrained, demonstrator: Demonstrator, limit: int, progress: Progress
) -> list[Episode]:
    episodes, unfit = encode_demonstrations(dataset, demonstrator, limit)
    _report_skipped(dataset, unfit, len(episodes), progress)
    for episode in episodes:
        for span in episode.trace.spans():
            check_ids(dataset, episode.example, span.tokens, pretrained)
    return episodes


def _report_skipped(dataset: Dataset, unfit: list[Skipped], left: int, progress: Progress) -> None:
    skipped = describe_skipped(dataset.path, dataset.skipped + unfit)
    if not left:
        raise InputError(
            f"{skipped}\nNo prompt is left. Mend or shorten them, or raise rollout.max_context_tokens."
        )
    if dataset.skipped or unfit:
        progress.warn(skipped)


def check_ids(dataset: Dataset, example: Example, tokens: Ints, pretrained: Pretrained) -> None:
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


def _context_needed(rollout: RolloutConfig, prompts: list[Prompt], limit: int, is_open: bool) -> int:
    """Memory is planned for the longest sequence that this run can produce, not for the model's limit."""
    longest = max(len(prompt.tokens) for prompt in prompts)
    needed = limit if is_open else min(limit, longest + rollout.max_new_tokens)
    if rollout.kv_cache_tokens and rollout.kv_cache_tokens < needed:
        raise InputError(
            f"rollout.kv_cache_tokens is {rollout.kv_cache_tokens}. Raise it to at least {needed}, "
            "which the longest prompt and its reply may take, or lower rollout.max_context_tokens."
        )
    return needed
