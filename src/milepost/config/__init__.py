"""A TOML file and overrides, as typed settings."""

from milepost.config.load import load_config
from milepost.config.sections import (
    MAX_KEPT_TOKENS,
    AlgorithmConfig,
    Config,
    DataConfig,
    EvalConfig,
    ModelConfig,
    RolloutConfig,
    RunConfig,
    TaskConfig,
    TrainConfig,
)

__all__ = [
    "MAX_KEPT_TOKENS",
    "AlgorithmConfig",
    "Config",
    "DataConfig",
    "EvalConfig",
    "ModelConfig",
    "RolloutConfig",
    "RunConfig",
    "TaskConfig",
    "TrainConfig",
    "load_config",
]
