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
from milepost.models import Architecture, Pretrained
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
        self.prompt_tokens = 0
        """Of the longest prompt that is answered in one reply."""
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
                longest = 0 if is_open else max(len(prompt.tokens) for prompt in prompts)
                self.prompt_tokens = max(self.prompt_tokens, longest)
                contexts.append(context_needed(config.rollout, longest, limit, is_open))
            if file.dataset not in codecs:
                variables = own.data.chat_template_args if own.data.apply_chat_template else None
                codecs[file.dataset] = Codec(tokenizer, variables, self.sampling.stop_tokens, vision)
        self.architecture = shape = shape_of_run(config, pretrained, max(contexts), not demonstrations)
        on_sglang = config.rollout.backend == "sglang" and not demonstrations
        self.needs_staging = on_sglang and (pretrained.is_fp8 or shape.quantisation is not None)
        """Whether the run's servers are SGLang's, and cannot start from `model.path` as it is."""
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


def shape_of_run(config: Config, pretrained: Pretrained, context_tokens: int, samples: bool) -> Architecture:
    """With its adapter and its low precision."""
    shape = dataclasses.replace(pretrained.architecture, context_tokens=context_tokens)
    shape = adapted(pretrained, shape, config.lora, config.run.seed)
    shape = quantised(pretrained, shape, config.model, config.rollout.precision)
    if samples and config.rollout.backend == "sglang":
        for refusal in fp8_refusals(pretrained, shape, config.sglang):
            raise InputError(refusal)
    return shape


def read_datasets(
    config: Config,
    files: Sequence[DataFile],
    demonstrations: bool = False,
    captions: bool = False,
    wants_images: bool = True,
) -> dict[DataFile, Dataset]:
    """Unless it `wants_images`, only a column that a setting names is read as images."""
    datasets = {}
    for file in dict.fromkeys(files):
        keys = config.dataset(file.dataset).data
        dataset = read_examples(
            file.path,
            prompt_key=keys.prompt_key,
            label_key=keys.label_key,
            image_key=keys.image_key if wants_images else keys.image_key or "",
            demonstrations=demonstrations,
            captions=captions,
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
    if any(token >= size for token in config.stop_token_ids):
        raise InputError(
            f"rollout.stop_token_ids holds {max(config.stop_token_ids)}, "
            f"but the model's last id is {size - 1}."
        )
    stop_tokens = pretrained.stop_tokens.union(config.stop_token_ids)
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


def context_needed(rollout: RolloutConfig, prompt_tokens: int, limit: int, is_open: bool) -> int:
    """Memory is planned for the longest sequence that this run can produce, not for the model's limit."""
    needed = limit if is_open else min(limit, prompt_tokens + rollout.max_new_tokens)
    if rollout.kv_cache_tokens and rollout.kv_cache_tokens < needed:
        raise InputError(
            f"rollout.kv_cache_tokens is {rollout.kv_cache_tokens}. Raise it to at least {needed}, "
            "which the longest prompt and its reply may take, or lower rollout.max_context_tokens."
        )
    return needed
