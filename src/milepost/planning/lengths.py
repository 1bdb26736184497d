"""How long a run's episodes can be: measured as the run would, or else assumed."""

from typing import NamedTuple

from milepost.assembly.evaluation import most_episodes
from milepost.assembly.inputs import Inputs, context_needed, read_datasets
from milepost.config import Config
from milepost.data.formats.function import is_function
from milepost.observe import Progress
from milepost.planning.unread import Unread

_ASSUMED_PROMPT_TOKENS = 1024


class Lengths(NamedTuple):
    context_tokens: int
    prompt_tokens: int
    held_out_episodes: int
    assumption: str | None = None


def read_lengths(config: Config, model: Unread) -> Lengths:
    files = [*config.training_files, *config.held_out_files.values()]
    if missing := next((file.path for file in files if not file.path.exists()), None):
        # A function may download or start anything.
        return _assume(
            config, model, f"{missing.name} {'is not called' if is_function(missing) else 'is missing'}"
        )
    if not model.has_tokenizer():
        return _assume(config, model, "model.path has no tokenizer")
    plain = config.model_copy(update={"lora": None})  # Adapting transformers' modules would open the weights.
    datasets = read_datasets(plain, files, config.is_supervised)
    inputs = Inputs(plain, datasets, Progress(steps=0), config.is_supervised)
    return Lengths(inputs.architecture.context_tokens, inputs.prompt_tokens, most_episodes(plain, inputs))


def _assume(config: Config, model: Unread, reason: str) -> Lengths:
    rollout, limit = config.rollout, model.context_limit(config.rollout.max_context_tokens)
    held_out = rollout.max_running_requests * bool(config.held_out_files)
    if not config.is_supervised and any(task.has_sessions for task in config.training_tasks):
        return Lengths(context_needed(rollout, 0, limit, is_open=True), 0, held_out)  # Whatever the data.
    is_limited = rollout.max_context_tokens is not None
    context = context_needed(rollout, _ASSUMED_PROMPT_TOKENS, limit, is_open=is_limited)
    prompt = 0 if config.is_supervised else max(0, context - rollout.max_new_tokens)
    remedy = "" if is_limited else " rollout.max_context_tokens sets another length."
    return Lengths(
        context, prompt, held_out, f"Episodes of {context:,} tokens are assumed, as {reason}.{remedy}"
    )
