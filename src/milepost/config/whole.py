"""All the sections together, and what they must keep to between them."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import model_validator

from milepost.config.algorithm import AlgorithmConfig
from milepost.config.diffusion import FLOW_ALGORITHMS, FLOW_LORA_LR, FLOW_LR, DiffusionConfig, idle_settings
from milepost.config.distill import DEFAULT_TEACHER, DistillConfig
from milepost.config.lora import LORA_LR, LoraConfig
from milepost.config.sections import (
    CheckpointConfig,
    ClusterConfig,
    DataConfig,
    DatasetConfig,
    EvalConfig,
    ModelConfig,
    RolloutConfig,
    RunConfig,
    SandboxConfig,
    ScheduleConfig,
    TaskConfig,
    TrainConfig,
    WeightsConfig,
)
from milepost.config.sglang import SglangConfig
from milepost.config.values import Section


class DataFile(NamedTuple):
    dataset: str
    """Whose settings it is read and played with: a name in `[datasets]`, or "" for `[data]` and `[task]`."""
    path: Path


class Config(Section):
    run: RunConfig = RunConfig()
    model: ModelConfig
    data: DataConfig = DataConfig()
    task: TaskConfig = TaskConfig()
    datasets: dict[str, DatasetConfig] | None = None
    sandbox: SandboxConfig = SandboxConfig()
    rollout: RolloutConfig = RolloutConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    train: TrainConfig = TrainConfig()
    lora: LoraConfig | None = None
    distill: DistillConfig | None = None
    diffusion: DiffusionConfig | None = None
    weights: WeightsConfig = WeightsConfig()
    sglang: SglangConfig = SglangConfig()
    cluster: ClusterConfig = ClusterConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig | None = None

    def dataset(self, name: str) -> DatasetConfig:
        return (
            self.datasets[name] if self.datasets and name else DatasetConfig(data=self.data, task=self.task)
        )

    def share_of(self, dataset: str) -> float:
        """Of the groups."""
        return self.dataset(dataset).weight / sum(self.dataset(name).weight for name in self.datasets or [""])

    @property
    def training_files(self) -> list[DataFile]:
        paths = ((name, self.dataset(name).data.path) for name in self.datasets or [""])
        return [DataFile(name, path) for name, path in paths if path]

    @property
    def held_out_files(self) -> dict[str, DataFile]:
        """By set. One named `math` or `math/anything` goes with the dataset `math`, if there is one."""
        files = {}
        for name, path in self.eval.data.items() if self.eval else ():
            dataset = name.partition("/")[0]
            files[name] = DataFile(dataset if dataset in (self.datasets or ()) else "", path)
        return files

    @property
    def training_tasks(self) -> list[TaskConfig]:
        return [self.dataset(name).task for name in self.datasets or [""]]

    @property
    def is_supervised(self) -> bool:
        return self.algorithm.name == "sft"

    @property
    def needs_reward(self) -> bool:
        return self.algorithm.name not in ("sft", "distill")

    @property
    def rolls_out(self) -> bool:
        return not self.is_supervised and not self.rollout.replay

    @property
    def resolved_train(self) -> TrainConfig:
        """Without engines, nothing pauses."""
        return self.train if self.rolls_out else self.train.model_copy(update={"paused_state": "device"})

    @property
    def critic_training(self) -> TrainConfig:
        return self.train.model_copy(update={"lr": self.algorithm.critic_lr or 5 * self.train.lr})

    @property
    def resolved_schedule(self) -> ScheduleConfig:
        """With what the algorithm's name decides of it."""
        if self.schedule.replace_flat_groups is not None:
            return self.schedule
        return self.schedule.model_copy(
            update={"replace_flat_groups": self.algorithm.recipe.replace_flat_groups}
        )

    @model_validator(mode="before")
    @classmethod
    def _defaults_follow_the_kind_of_run(cls, sections: Any) -> Any:
        if not isinstance(sections, dict):
            return sections
        algorithm, has_adapter = sections.get("algorithm"), sections.get("lora") is not None
        if isinstance(algorithm, dict) and algorithm.get("name") in FLOW_ALGORITHMS:
            sections = sections | {"diffusion": {} if (own := sections.get("diffusion")) is None else own}
        defaults: dict[str, dict[str, Any]] = {"train": {"lr": LORA_LR}} if has_adapter else {}
        if sections.get("diffusion") is not None:
            lr = FLOW_LORA_LR if has_adapter else FLOW_LR
            defaults = {"train": {"lr": lr}, "algorithm": {"name": FLOW_ALGORITHMS[0]}}
        tables = {name: sections.get(name, {}) for name in defaults}
        return sections | {
            name: defaults[name] | own for name, own in tables.items() if isinstance(own, dict)
        }

    @model_validator(mode="after")
    def _settings_suit_a_diffusion_model(self) -> Self:
        if not self.diffusion:
            return self
        if (name := self.algorithm.name) not in (*FLOW_ALGORITHMS, "sft"):
            raise ValueError(
                f'algorithm.name is "{name}". With [diffusion], give "flow_grpo", "nft" or "sft"'
            )
        tables = [dict(self), *(dict(own) for own in (self.datasets or {}).values())]
        if idle := list(dict.fromkeys(key for table in tables for key in idle_settings(name, table))):
            verb, pronoun = ("has", "it") if len(idle) == 1 else ("have", "them")
            raise ValueError(
                f'{" and ".join(idle)} {verb} no effect on a diffusion model under "{name}". Remove {pronoun}'
            )
        if self.model.is_quantised:
            raise ValueError('model.precision must be "bf16", "fp32" or "auto" for a diffusion model')
        if self.diffusion.negative_prompt and self.diffusion.guidance_under(name) == 1:
            raise ValueError("diffusion.negative_prompt has no effect unless diffusion.guidance is above 1")
        if self.algorithm.own("loss") and self.diffusion.nft_beta != DiffusionConfig().nft_beta:
            raise ValueError("diffusion.nft_beta has no effect with your own algorithm.loss. Remove it")
        return self

    @model_validator(mode="after")
    def _built_in_rewards_suit_the_model(self) -> Self:
        unfit = ("math",) if self.diffusion else ("jpeg", "pickscore")
        for task in (self.task, *self.training_tasks):
            if task.group_reward == "jpeg":
                raise ValueError(
                    'task.group_reward is "jpeg", which scores one sample. Give it as task.reward'
                )
            for reward in (task.reward, task.group_reward):
                if reward in unfit:
                    kind, remedy = (
                        ("text", "Choose another") if self.diffusion else ("images", "Add [diffusion]")
                    )
                    raise ValueError(
                        f'the reward "{reward}" scores {kind}, and this run makes none. {remedy}'
                    )
        return self

    @model_validator(mode="after")
    def _evaluated_samples_differ(self) -> Self:
        held_out = self.eval
        if held_out and held_out.samples_per_prompt > 1 and not held_out.temperature and not self.diffusion:
            raise ValueError(
                "eval.samples_per_prompt is above 1, but at eval.temperature 0 all samples are equal. "
                "Set a temperature, such as 0.6"
            )
        return self

    @model_validator(mode="after")
    def _one_thing_says_what_is_trained(self) -> Self:
        if self.lora and self.train.freeze_experts:
            raise ValueError(
                "train.freeze_experts has no effect with [lora], which freezes the whole model. Remove it, "
                'and to give the experts no adapter, set lora.targets without "experts"'
            )
        return self

    @model_validator(mode="after")
    def _says_what_to_do(self) -> Self:
        if self.needs_reward and not all(task.can_score or task.source for task in self.training_tasks):
            raise ValueError('task.reward is missing. Add reward = "..." or agent = "..." under [task]')
        if self.is_supervised and self.rollout.replay:
            raise ValueError('rollout.replay is set, but "sft" learns from data.path. Remove one of the two')
        if self.is_supervised and self.eval and self.eval.mode == "dedicated":
            raise ValueError(
                'eval.mode is "dedicated", but "sft" starts no engine. Use "shared" or "external"'
            )
        return self

    @model_validator(mode="after")
    def _a_teacher_sees_what_the_student_drew_from(self) -> Self:
        if not self.distill:
            if self.algorithm.name == "distill":
                raise ValueError('distill.teacher is missing. Add teacher = "..." under [distill]')
            return self
        if self.is_supervised:
            raise ValueError('[distill] has no effect under "sft", which samples nothing. Remove it')
        if self.rollout.top_k or self.rollout.top_p < 1:
            raise ValueError(
                "rollout.top_p and rollout.top_k cannot be used with [distill]: the student could never "
                "learn an id that they cut off. Remove them"
            )
        temperatures = {self.rollout.temperature, (self.eval and self.eval.temperature) or 1}
        if self.distill.has_served_teacher and temperatures != {1}:
            raise ValueError("a served teacher scores at temperature 1, so the student must sample at 1 too")
        if self.rollout.replay and list(self.distill.teacher) != [DEFAULT_TEACHER]:
            raise ValueError("rollout.replay does not know each example's teacher. Give distill.teacher one")
        return self

    @model_validator(mode="after")
    def _distillation_has_something_to_measure(self) -> Self:
        if self.algorithm.name != "distill":
            return self
        tasks = [self.dataset(file.dataset).task for file in self.held_out_files.values()]
        if self.eval and not self.eval.temperature and not all(task.can_score for task in tasks):
            raise ValueError(
                "eval.temperature is 0, but with no reward an evaluation measures only the divergence from "
                "the teacher, which needs sampling. Set it to 1"
            )
        if self.schedule.replace_flat_groups:
            raise ValueError(
                'schedule.replace_flat_groups goes by rewards, and "distill" does not. Remove it'
            )
        return self

    @model_validator(mode="after")
    def _has_samples_to_compare(self) -> Self:
        compares = (
            self.algorithm.recipe.advantage in ("grpo", "rloo") or self.resolved_schedule.replace_flat_groups
        )
        if compares and self.rollout.samples_per_prompt < 2:
            raise ValueError(
                "rollout.samples_per_prompt is 1, but this run compares a prompt's samples, and one has "
                "nothing to be compared with. Raise it"
                + ', or set algorithm.name to "reinforce++"'
                * (not self.diffusion)
            )
        return self

    @model_validator(mode="after")
    def _every_update_has_a_group(self) -> Self:
        updates, groups = self.train.updates_per_step, self.rollout.prompts_per_step
        if updates > groups:
            raise ValueError(
                f"train.updates_per_step is {updates}, but must be at most rollout.prompts_per_step, "
                f"which is {groups}. Each update needs a group of its own"
            )
        return self

    @model_validator(mode="after")
    def _turns_do_not_overlap(self) -> Self:
        if self.rollout.take_turns and self.schedule.max_staleness:
            raise ValueError(
                "rollout.take_turns stops rollout while the trainer works, and schedule.max_staleness is "
                "there to overlap them. Set one of the two"
            )
        if self.train.paused_state != "device" and not self.rollout.take_turns:
            raise ValueError(
                "train.paused_state has no effect, since the trainer pauses only under rollout.take_turns. "
                "Set that to true, or remove it"
            )
        return self

    @model_validator(mode="after")
    def _sglang_is_the_backend(self) -> Self:
        self.sglang.check_against(self.rollout.backend, self.rollout.engines, self.rollout.gpus)
        return self

    @model_validator(mode="after")
    def _low_precision_can_be_served(self) -> Self:
        model, rollout = self.model, self.rollout
        if model.is_quantised and rollout.precision:
            raise ValueError(
                f'rollout.precision is for the engines alone, but model.precision is "{model.precision}", '
                "which covers both them and the trainer. Set one of the two"
            )
        if model.is_quantised and self.lora:
            raise ValueError(
                f'model.precision is "{model.precision}", but an adapter that is trained on a quantised base '
                "does not suit model.path, to which it is exported. Set rollout.precision in its place"
            )
        if rollout.precision and self.is_supervised:
            raise ValueError('rollout.precision has no effect under "sft", which samples nothing. Remove it')
        if rollout.backend == "sglang" and rollout.precision:
            self.sglang.check_precision("rollout.precision", rollout.precision)
        if rollout.backend == "sglang" and model.is_quantised:
            self.sglang.check_precision("model.precision", model.precision)
        return self

    @model_validator(mode="after")
    def _replay_has_a_folder_of_its_own(self) -> Self:
        if self.rollout.replay == self.run.dir:
            raise ValueError("rollout.replay is this run's own folder. Set run.dir to a new one")
        return self

    @model_validator(mode="after")
    def _evaluation_can_score(self) -> Self:
        for name, file in self.held_out_files.items():
            if self.needs_reward and not (task := self.dataset(file.dataset).task).can_score:
                raise ValueError(
                    "eval.data is measured without task.source, so set task.agent or task.reward too"
                    if task.source
                    else f"eval.data's set {name} has no task. Set task.reward, or name it after a dataset, "
                    f'as in {{ "{self.training_files[0].dataset}/{name}" = "..." }}'
                )
        return self

    @model_validator(mode="after")
    def _datasets_go_together(self) -> Self:
        if self.datasets and self.data.path:
            raise ValueError("data.path has no effect beside [datasets]. Give it a table there, or remove it")
        reads_limit = self.algorithm.recipe.length_penalty or self.algorithm.recipe.average == "constant"
        if reads_limit and len({task.max_episode_tokens for task in self.training_tasks}) > 1:
            raise ValueError(
                "task.max_episode_tokens differs between datasets, but this algorithm measures every "
                "episode's length against one limit. Set it under [task] alone"
            )
        return self
