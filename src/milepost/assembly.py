"""Builds a run's parts from its config. Whatever can be refused is refused before any weights load."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from milepost import hardware
from milepost.config import Config, DataConfig, EvalConfig, RolloutConfig
from milepost.data import Dataset, describe_skipped, read_examples, shuffled_epochs
from milepost.engines import Engine, Sampling
from milepost.engines.native import NativeEngine, plan_cache_tokens
from milepost.errors import InputError
from milepost.kernels import select_kernels
from milepost.models import Decoder, Pretrained
from milepost.observe import Progress, RunFolder
from milepost.observe.recorder import Recorder
from milepost.schedule import Learner, Rollout
from milepost.sessions import Prompt, decode_reply, encode_prompts
from milepost.tasks import RewardPool, needs_labels
from milepost.trainers import DeviceTrainer, Trainer
from milepost.trainers.memory import head_bytes, state_bytes


@dataclass(frozen=True)
class HeldOut:
    name: str
    prompts: list[tuple[int, Prompt]]
    rollout: Rollout


@dataclass(frozen=True)
class Run:
    prompts: Iterator[tuple[int, Prompt]]
    """(epoch, prompt), without end."""
    engine: Engine
    rollout: Rollout
    trainer: Trainer
    learner: Learner
    held_out: HeldOut | None
    recorder: Recorder
    export: Callable[[Path], None]


@contextmanager
def assemble(config: Config) -> Iterator[Run]:
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(config.run.steps))
        progress.phase("checking the data, reward and model")
        folder = stack.enter_context(RunFolder(config.run))
        device = hardware.choose_device(config.model)
        datasets = _read_datasets(config)
        rewards = stack.enter_context(RewardPool(config.task))
        pretrained = Pretrained(config.model.path)
        sampling, limit = _sampling(config.rollout, pretrained), _context_limit(config.rollout, pretrained)
        prompts, *held_out_prompts = [
            _encode(data, pretrained, config.data, limit, progress) for data in datasets
        ]
        context = _context_needed(config.rollout, [prompts, *held_out_prompts], limit)

        progress.phase("loading the model")
        decode = partial(decode_reply, pretrained.tokenizer)
        trainer = _load_trainer(config, pretrained, context, device)
        engine = _start_engine(config.rollout, trainer.model, decode, sum(map(len, held_out_prompts)))
        rollout = Rollout(
            engine, rewards, decode, sampling, config.rollout.samples_per_prompt, context, config.run.seed
        )
        held_out = _held_out(config.eval, held_out_prompts[0], rollout) if config.eval else None

        folder.start(config)
        labels = f"labels from {datasets[0].label_key!r}" if datasets[0].label_key else "no label column"
        progress.note(
            f"Training {config.model.path} on {len(prompts)} prompts, with {labels}.\n"
            f"{hardware.describe(device, trainer.model.dtype)}, {engine.cache_tokens} tokens of cache, "
            f"{trainer.budget.tokens} tokens per micro-batch.\nResults go to {folder.path}"
        )
        yield Run(
            prompts=(
                (epoch, prompts[index]) for epoch, index in shuffled_epochs(len(prompts), config.run.seed)
            ),
            engine=engine,
            rollout=rollout,
            trainer=trainer,
            learner=Learner(trainer, config.algorithm, config.train.updates_per_step),
            held_out=held_out,
            recorder=Recorder(folder, progress, config.model.exact_logprobs),
            export=lambda target: pretrained.export(trainer.weights(), sampling.stop_tokens, target),
        )


def _read_datasets(config: Config) -> list[Dataset]:
    """The training data, then the held-out data if there is any."""
    paths = [config.data.path, *(config.eval.data.values() if config.eval else [])]
    datasets = [
        read_examples(p, prompt_key=config.data.prompt_key, label_key=config.data.label_key) for p in paths
    ]
    if needs_labels(config.task) or any(dataset.label_key for dataset in datasets):
        for dataset in datasets:
            if dataset.label_key is None:
                raise InputError(
                    f"{dataset.path}: this run needs labels, and no column here looks like them. "
                    f"Rename one, or set data.label_key. The columns are: {', '.join(dataset.columns)}."
                )
    return datasets


def _sampling(config: RolloutConfig, pretrained: Pretrained) -> Sampling:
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
    )


def _context_limit(config: RolloutConfig, pretrained: Pretrained) -> int:
    limit = pretrained.architecture.context_tokens
    if (config.max_context_tokens or 0) > limit:
        raise InputError(
            f"rollout.max_context_tokens is {config.max_context_tokens}. Lower it to the model's {limit}."
        )
    return config.max_context_tokens or limit


def _encode(
    dataset: Dataset, pretrained: Pretrained, config: DataConfig, limit: int, progress: Progress
) -> list[Prompt]:
    prompts, unfit = encode_prompts(dataset, pretrained.tokenizer, config, limit)
    if not prompts:
        skipped = describe_skipped(dataset.path, dataset.skipped + unfit)
        raise InputError(f"{skipped}\nNo prompt is left. Shorten them, or raise rollout.max_context_tokens.")
    if dataset.skipped or unfit:
        progress.warn(describe_skipped(dataset.path, dataset.skipped + unfit))
    for prompt in prompts:
        if prompt.tokens.max() >= pretrained.architecture.vocab_size:
            raise InputError(
                f"{dataset.path}, {prompt.example.where}: the tokenizer gives id {prompt.tokens.max()}, "
                "which the model lacks. Use the model's own tokenizer, or resize its embedding."
            )
    return prompts


def _context_needed(config: RolloutConfig, datasets: list[list[Prompt]], limit: int) -> int:
    """Memory is planned for the longest sequence that this run can produce, not for the model's limit."""
    needed = min(
        limit, max(len(prompt.tokens) for prompts in datasets for prompt in prompts) + config.max_new_tokens
    )
    if config.kv_cache_tokens and config.kv_cache_tokens < needed:
        raise InputError(
            f"rollout.kv_cache_tokens is {config.kv_cache_tokens}. Raise it to at least {needed}, "
            "which the longest prompt and its reply may take."
        )
    return needed


def _load_trainer(
    config: Config, pretrained: Pretrained, context: int, device: torch.device
) -> DeviceTrainer:
    architecture = dataclasses.replace(pretrained.architecture, context_tokens=context)
    dtype, keep_reference = hardware.choose_dtype(config.model, device), config.algorithm.kl_coef > 0
    copies = 1 + keep_reference  # The engine's, and the reference model.
    needed = state_bytes(architecture, dtype) + copies * architecture.parameters * dtype.itemsize
    if needed > (free := hardware.free_bytes(device)):
        raise InputError(
            f"model.path: {pretrained.name} needs {needed / 2**30:.1f} GiB for its weights and optimizer, "
            f"and {device} has {free / 2**30:.1f} GiB free. Free some memory, or choose a smaller model."
        )
    kernels = select_kernels(device, exact=config.model.exact_logprobs)
    masters = Decoder(architecture, kernels, torch.float32, device)
    pretrained.load_into(masters)
    return DeviceTrainer(masters, dtype, config.train, config.run.steps, keep_reference)


def _start_engine(
    config: RolloutConfig, model: Decoder, decode: Callable[[list[int]], str], held_out_prompts: int
) -> NativeEngine:
    """With no more slots than this run can fill, since each costs cache memory and start-up time."""
    requests = max(config.prompts_per_step * config.samples_per_prompt, held_out_prompts)
    config = config.model_copy(update={"max_running_requests": min(config.max_running_requests, requests)})
    room_bytes = int(0.45 * (hardware.free_bytes(model.device) - head_bytes(model)))
    tokens = plan_cache_tokens(model.architecture, model.dtype, config, room_bytes)
    return NativeEngine(model.copy(), config.model_copy(update={"kv_cache_tokens": tokens}), decode)


def _held_out(config: EvalConfig, prompts: list[Prompt], rollout: Rollout) -> HeldOut:
    sampling = dataclasses.replace(rollout.sampling, temperature=config.temperature)
    once = dataclasses.replace(rollout, sampling=sampling, samples_per_prompt=1)
    return HeldOut(next(iter(config.data)), [(0, prompt) for prompt in prompts], once)
