"""A TOML file and overrides, as typed settings."""

from milepost.config.algorithm import AlgorithmConfig
from milepost.config.diffusion import DiffusionConfig
from milepost.config.load import load_config, load_runs
from milepost.config.lora import LoraConfig
from milepost.config.sections import (
    CheckpointConfig,
    ClusterConfig,
    DataConfig,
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
from milepost.config.values import MAX_KEPT_TOKENS
from milepost.config.whole import Config, DataFile

__all__ = [
    "MAX_KEPT_TOKENS",
    "AlgorithmConfig",
    "CheckpointConfig",
    "ClusterConfig",
    "Config",
    "DataConfig",
    "DataFile",
    "DiffusionConfig",
    "EvalConfig",
    "LoraConfig",
    "ModelConfig",
    "RolloutConfig",
    "RunConfig",
    "SandboxConfig",
    "ScheduleConfig",
    "SglangConfig",
    "TaskConfig",
    "TrainConfig",
    "WeightsConfig",
    "load_config",
    "load_runs",
]
