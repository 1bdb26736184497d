"""Every setting, by section. A component receives its own section and no other."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from milepost.config.values import (
    MAX_KEPT_TOKENS,
    Converted,
    DecayRate,
    Gpus,
    Location,
    LowPrecision,
    Name,
    Section,
    Table,
    Temperature,
    Words,
)


class RunConfig(Section):
    dir: Location = Path("runs/default")
    """Where the run's metrics, samples and final model go."""
    steps: int = Field(default=100, ge=1)
    """How many times to roll out, train and update the weights."""
    seed: int = Field(default=0, ge=0)
    """Decides the order of the data and every sample."""
    saved_episodes: int = Field(default=256, ge=0)
    """Episodes written under `samples/` at each step."""
    save_routes: bool = False
    """Write their tokens' experts too, for `rollout.replay`. They take many times the room."""
    save_images: bool = True
    """Write their images under `images/`, each once. `rollout.replay` needs them."""
    trackers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], Converted] = ()
    """[Where else](trackers.md) metrics and evaluations go: `tensorboard`, `wandb` or both."""


class ModelConfig(Section):
    path: Name
    """A Hugging Face folder or hub name. With `[diffusion]`, also `file.py:function` that returns one."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes the GPU when there is one."""
    precision: Literal["auto", "bf16", "fp32", LowPrecision] = "auto"
    """What the model computes in: `bf16`, `fp32` or a [low precision](precision.md). `auto` is bf16 where the
    hardware has it. Master weights are fp32."""
    keep_bf16: Annotated[tuple[Name, ...], Converted] = ()
    """Parts of names, such as `layers.0` or `down_proj`, whose matrices a low precision leaves alone."""
    fp8_gradients: bool = False
    """With `precision = "fp8"`, the backward pass multiplies in FP8 too."""
    exact_logprobs: bool = True
    """Make sampled and trained log-probabilities bit-equal, and samples independent of their batch."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model, with all your rights. Some models need it."""
    image_args: Table = Field(default_factory=dict)
    """Settings for the model's image processor, such as `{ do_image_splitting = false }`."""

    @property
    def is_quantised(self) -> bool:
        return self.precision in get_args(LowPrecision)

    @model_validator(mode="after")
    def _gradients_have_an_effect(self) -> Self:
        if self.fp8_gradients and self.precision != "fp8":
            raise ValueError('model.fp8_gradients needs model.precision = "fp8". Set that, or remove it')
        return self


class DataConfig(Section):
    path: Location | None = None
    """A JSONL, JSON, Parquet, CSV or TSV file, an Arrow folder, or `file.py:function` that returns rows."""
    prompt_key: str | None = None
    """The prompt's column; dots reach into nested values. Found by name unless given."""
    label_key: str | None = None
    """The label's column; dots reach into nested values. Found by name unless given."""
    image_key: str | None = None
    """The images' column; dots reach into nested values. Found by name unless given, and `""` takes none."""
    apply_chat_template: bool = True
    """Render prompts through the model's chat template, if it has one."""
    chat_template_args: Table = Field(default_factory=dict)
    """Variables for the chat template, such as `{ enable_thinking = false }`."""


class TaskConfig(Section):
    reward: Name | None = None
    """`math`, `jpeg`, `pickscore`, `file.py:function` or `module:function`, for what no agent has scored."""
    group_reward: Name | None = None
    """A function that sees all the episodes of a group, and returns a reward for each."""
    agent: Name | None = None
    """A function that plays one episode in a session. Without one, an episode is a single reply."""
    source: Name | None = None
    """A function that makes each whole group, from episodes of its own choice."""
    max_turns: int = Field(default=100, ge=1)
    """The most replies in an episode, over all its branches."""
    max_episode_tokens: int | None = Field(default=None, ge=1)
    """The most tokens sampled in an episode, over all its turns."""
    episode_timeout_s: float = Field(default=3600.0, gt=0)
    """An agent that takes longer is cancelled."""
    on_limit: Literal["score", "mask", "penalise"] = "score"
    """For an episode that a limit cut short: score it as it is, leave it out, or subtract `limit_penalty`."""
    limit_penalty: float = Field(default=1.0, gt=0)
    """What `penalise` takes from the reward."""
    reward_timeout_s: float = Field(default=30.0, gt=0)
    """A reward that takes longer is ended."""
    reward_workers: int | None = Field(default=None, ge=1)
    """Processes that compute rewards, on each machine. Sized from its core count unless given."""

    @property
    def has_sessions(self) -> bool:
        return bool(self.agent or self.source)

    @property
    def can_score(self) -> bool:
        """Without its source, as in an evaluation."""
        return bool(self.agent or self.reward or self.group_reward)

    @model_validator(mode="after")
    def _penalty_has_an_effect(self) -> Self:
        if (
            self.on_limit != "penalise"
            and self.limit_penalty != TaskConfig.model_fields["limit_penalty"].default
        ):
            raise ValueError('task.limit_penalty has no effect unless task.on_limit is "penalise"')
        return self


class DatasetConfig(Section):
    """A table in `[datasets]`, with all that it takes from `[data]` and `[task]`."""

    weight: float = 1.0
    data: DataConfig
    task: TaskConfig


class SandboxConfig(Section):
    provider: Literal["bubblewrap", "docker", "e2b", "daytona", "modal", "unsandboxed"] = "bubblewrap"
    """Where an agent's commands run. `unsandboxed` runs them on this machine, with all your rights."""
    image: Name | None = None
    """The image, or the provider's template, for tasks that name none. Bubblewrap takes none."""
    command_timeout_s: float = Field(default=60.0, gt=0)
    """A command that takes longer is ended, and the agent is told."""
    memory_mib: int = Field(default=2048, ge=64)
    """The memory of each sandbox."""
    max_processes: int = Field(default=256, ge=8)
    """Processes and threads at once in each sandbox."""
    max_output_bytes: int = Field(default=16384, ge=256)
    """What is kept of a command's output: its start and its end."""


class RolloutConfig(Section):
    backend: Literal["native", "sglang"] = "native"
    """Milepost's own engine, or SGLang servers as `[sglang]` describes them."""
    precision: LowPrecision | None = None
    """A [low precision](precision.md) for the engines alone. Their gap is measured and corrected."""
    prompts_per_step: int = Field(default=32, ge=1)
    """Groups in a step."""
    samples_per_prompt: int = Field(default=8, ge=1)
    """Episodes in a group. Most algorithms compare them with each other, and need at least two."""
    max_new_tokens: int = Field(default=1024, ge=1)
    """The longest reply."""
    max_context_tokens: int | None = Field(default=None, ge=2)
    """The longest prompt plus reply. The model's own limit unless given."""
    temperature: Temperature = 1.0
    """Divides the logits, in the engine and the trainer alike."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Draw from the likeliest tokens that together reach this probability."""
    top_k: int | None = Field(default=None, le=MAX_KEPT_TOKENS)
    """Draw from this many likeliest tokens."""
    stop_token_ids: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Converted] = ()
    """Ids that end a reply, besides the model's own."""
    stop_strings: Words = ()
    """Text that ends a reply and stays in it."""
    engines: int = Field(default=1, ge=1, le=1024)
    """Engines that roll out. One runs inside this process; several, or any with `gpus`, in their own."""
    gpus: Gpus = ()
    """The GPUs that engine processes are dealt to. Unless given, all but the trainer's, or else those."""
    take_turns: bool = False
    """Engines share the trainer's GPUs, and give up their caches while it trains."""
    engine_timeout_s: float = Field(default=120.0, gt=0)
    """An engine process that answers no health check, or takes no weights, for this long is restarted."""
    max_running_requests: int = Field(default=512, ge=1)
    """Episodes that each engine works on at once."""
    kv_cache_tokens: int | None = Field(default=None, ge=1)
    """The size of each engine's key-value cache. Sized from free memory unless given."""
    kv_on_update: Literal["recompute", "keep"] = "recompute"
    """When weights change under a running episode, compute its context again, or keep the old one."""
    replay: Location | None = None
    """Another run's folder. Each step trains on the episodes that it saved, and no engine starts."""

    @field_validator("temperature")
    @classmethod
    def _temperature_lets_samples_differ(cls, temperature: float) -> float:
        if temperature <= 0:
            raise ValueError(
                "must be above 0. At 0 all samples of a prompt are equal, so there is nothing to learn. "
                "For greedy evaluation, use eval.temperature"
            )
        return temperature

    @field_validator("top_k")
    @classmethod
    def _top_k_lets_samples_differ(cls, top_k: int | None) -> int | None:
        if top_k is not None and top_k < 2:
            raise ValueError(
                "must be at least 2. At 1 all samples of a prompt are equal, so there is nothing to learn. "
                "To draw from every token, leave it out"
            )
        return top_k

    @field_validator("stop_strings")
    @classmethod
    def _stop_strings_are_not_empty(cls, strings: tuple[str, ...]) -> tuple[str, ...]:
        if "" in strings:
            raise ValueError("must not hold an empty string, which would end every reply at once")
        return strings


class ScheduleConfig(Section):
    max_staleness: int = Field(default=0, ge=0)
    """How many steps a group's oldest token may lag the trainer. Above 0, rollout and training overlap."""
    on_stale: Literal["wait", "retry", "discard"] = "wait"
    """For a group that the next step would push past the limit: wait for it, sample it again, or drop it."""
    replace_flat_groups: bool | None = None
    """Replace each group whose rewards are all equal with the next prompt's. If unset, only for `dapo`."""
    max_refused_groups: int = Field(default=512, ge=1)
    """The run stops when the buffer has refused this many groups in a row."""
    buffer: Name | None = None
    """Your own subclass of `milepost.Buffer`, as `file.py:Class` or `package.module:Class`."""


_DIVIDING_RANKS = (
    ("pipeline_ranks", "tensor_ranks", "sequence_ranks"),
    ("replicas", "pipeline_ranks", "expert_ranks"),
)
"""Experts are dealt over the same ranks that divide attention."""


class TrainConfig(Section):
    backend: Literal["fsdp", "megatron"] = "fsdp"
    """The trainer: PyTorch's FSDP2, and on one rank plain PyTorch; or [Megatron Core](megatron.md)."""
    ranks: int = Field(default=1, ge=1, le=4096)
    """Processes that train together, each on a GPU of its own. With `fsdp`, one runs in this process."""
    replicas: int = Field(default=1, ge=1)
    """Whole copies of the weights and optimizer. Each is sharded over its part of the ranks."""
    pipeline_ranks: int = Field(default=1, ge=1)
    """With `megatron`, the stages that divide the layers between them."""
    tensor_ranks: int = Field(default=1, ge=1)
    """With `megatron`, ranks that divide each layer's heads and MLP between them."""
    sequence_ranks: int = Field(default=1, ge=1)
    """Ranks that split each micro-batch's tokens between them, for contexts too long for one."""
    expert_ranks: int = Field(default=1, ge=1)
    """Ranks that divide each layer's experts between them, and send tokens to them instead of gathering."""
    transformer_engine: bool = True
    """With `megatron`, use Transformer Engine's linear modules if it is installed."""
    gpus: Gpus = ()
    """Each rank's GPU on this machine. Unless given, the first ones."""
    rank_timeout_s: float = Field(default=120.0, gt=0)
    """When a rank answers no health check for this long, training restarts from the last checkpoint."""
    lr: float = Field(default=1e-6, gt=0)
    """AdamW's rate after warm-up. With `[lora]` or `[diffusion]` the default is 1e-5, and with both 3e-4."""
    warmup_steps: int = Field(default=10, ge=0)
    """Steps over which the learning rate rises linearly."""
    lr_schedule: Literal["constant", "linear"] = "constant"
    """After warm-up, the learning rate stays, or falls linearly towards 0 at the end of the run."""
    betas: Annotated[tuple[DecayRate, DecayRate], Converted] = (0.9, 0.99)
    """AdamW's decay rates for its two moments."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's weight decay, on matrices only."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """A longer gradient is scaled down to this norm."""
    optimizer_state: Literal["device", "host", "disk"] = "device"
    """Where the master weights and AdamW's moments lie between updates. The results are the same."""
    optimizer_moments: Literal["fp32", "bf16"] = "fp32"
    """What the moments are stored in. `bf16` halves them, and rounds them stochastically."""
    paused_state: Literal["device", "host", "disk"] = "device"
    """With `rollout.take_turns`, where the trainer's weights and optimizer wait while the engines work."""
    scratch_dir: Location | None = None
    """For state on `disk`, a folder on a local disk. Unless given, `scratch/` in `run.dir`."""
    updates_per_step: int = Field(default=1, ge=1)
    """Optimizer updates in a step, each on its share of the groups. Clipping acts from the second."""
    tokens_per_microbatch: int | None = Field(default=None, ge=1)
    """Tokens in one forward and backward pass. Sized from free memory unless given."""
    recompute_activations: bool | None = None
    """Recompute each layer in the backward pass. Unless given, only for micro-batches that need it."""
    share_prefixes: bool = True
    """Compute a history that several sequences share once. It changes only the speed and the rounding."""
    replay_routing: bool = True
    """In a mixture of experts, send each token through the experts that it took in the engine."""
    freeze_experts: bool = False
    """Leave the routed experts as they are, which saves their optimizer state. The routers still learn."""

    @model_validator(mode="after")
    def _ranks_divide_evenly(self) -> Self:
        for names in _DIVIDING_RANKS:
            counts = {name: count for name in names if (count := getattr(self, name)) > 1}
            if self.ranks % (product := math.prod(counts.values())):
                raise ValueError(
                    f"{' times '.join(f'train.{name}' for name in counts)} is {product}, which does not "
                    f"divide train.ranks, {self.ranks}. Set train.ranks to a multiple of {product}"
                )
        if self.gpus and len(self.gpus) != self.ranks:
            raise ValueError(
                f"train.gpus lists {len(self.gpus)} GPUs, but train.ranks is {self.ranks}. List one for each"
            )
        return self

    @model_validator(mode="after")
    def _scratch_is_used(self) -> Self:
        if self.scratch_dir and "disk" not in (self.optimizer_state, self.paused_state):
            raise ValueError(
                "train.scratch_dir has no effect, since nothing lies on disk. "
                'Remove it, or set train.optimizer_state or train.paused_state to "disk"'
            )
        return self


class WeightsConfig(Section):
    transport: Literal["auto", "cuda-ipc", "shared-memory", "p2p", "broadcast", "disk", "disk-delta"] = "auto"
    """How weights reach engine processes. Naming one gives even a single engine a process of its own."""
    bucket_mib: int = Field(default=512, ge=1)
    """`broadcast` and `p2p` hold this much of the weights in flight, or one tensor if that is larger."""
    dir: Location | None = None
    """This run's own folder for `disk`, `disk-delta` and FP8 on SGLang, or else `weights/` in `run.dir`."""


class ClusterConfig(Section):
    address: Name | None = None
    """A Ray cluster's, or `auto` for the one that this machine is part of. Unless given, `RAY_ADDRESS`."""
    wait_s: float = Field(default=600.0, gt=0)
    """How long to wait for the cluster's GPUs to become free."""


class CheckpointConfig(Section):
    every: int = Field(default=25, ge=1)
    """Steps between checkpoints. A run also saves when it ends or is stopped."""
    keep: int = Field(default=2, ge=0)
    """How many of the newest checkpoints stay. With 0, none is written."""


class EvalConfig(Section):
    data: dict[Name, Location] = Field(default_factory=dict)
    """Held-out examples, read like `data.path`: a file, a list of files, or a table of names and files."""
    every: int | None = Field(default=None, ge=1)
    """Steps between evaluations, besides those before and after training."""
    mode: Literal["shared", "dedicated", "external"] = "shared"
    """On the rollout engines, on engines of its own, or by your `function` or `command`."""
    samples_per_prompt: int = Field(default=1, ge=1)
    """Replies to each prompt, and the largest k of pass@k."""
    temperature: Temperature = 0.0
    """0 takes the likeliest token."""
    pass_reward: float = 1.0
    """The least reward that counts as a pass."""
    timeout_s: float = Field(default=3600.0, gt=0)
    """An evaluation that takes longer is ended, and its point is skipped."""
    gpus: Gpus = ()
    """`dedicated`: one engine starts on each. Unless given, one engine shares the trainer's device."""
    function: Name | None = None
    """`external`: `file.py:function` or `package.module:function`, called with a model folder."""
    command: Words = ()
    """`external`: a program and its arguments, in which `{folder}` stands for a model folder."""

    def is_due(self, step: int, steps: int) -> bool:
        return step in (0, steps) or (self.every is not None and step % self.every == 0)

    @field_validator("data", mode="before")
    @classmethod
    def _name_the_sets(cls, data: object) -> object:
        if isinstance(data, dict):
            return data
        paths: Any = data if isinstance(data, list | tuple) else [data]
        if not all(isinstance(path, str | Path) for path in paths):
            raise ValueError('must be a path in quotes, a list of them, or a table such as { a = "a.jsonl" }')
        sets = {Path(path).name.partition(".py:")[2] or Path(path).stem: path for path in paths}
        if len(sets) < len(paths):
            raise ValueError('needs distinct names. Give them in a table, such as { a = "a/test.jsonl" }')
        return sets

    @model_validator(mode="after")
    def _mode_has_what_it_needs(self) -> Self:
        if self.mode == "external":
            if bool(self.function) == bool(self.command):
                raise ValueError('eval.mode is "external", so set one of eval.function and eval.command')
            if self.command and not any("{folder}" in argument for argument in self.command):
                raise ValueError("eval.command must hold {folder}, where the model's folder goes")
        elif not self.data and not (self.function or self.command):
            raise ValueError('eval.data is missing. Add data = "..." under [eval]')
        for name, modes in _EVAL_MODES_OF.items():
            default = EvalConfig.model_fields[name].get_default(call_default_factory=True)
            if self.mode not in modes and getattr(self, name) != default:
                raise ValueError(
                    f'eval.{name} has no effect when eval.mode is "{self.mode}". '
                    f'Remove it, or set eval.mode to "{modes[0]}"'
                )
        return self


_EVAL_MODES_OF = {
    **dict.fromkeys(["data", "samples_per_prompt", "temperature", "pass_reward"], ("shared", "dedicated")),
    **dict.fromkeys(["function", "command"], ("external",)),
    "gpus": ("dedicated",),
}
